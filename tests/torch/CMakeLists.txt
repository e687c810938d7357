if(NOT ZEROCORE_TORCH)
  return()
endif()

add_library(torch_optimizers STATIC optimizers.cpp)
target_link_libraries(torch_optimizers PUBLIC zerocore::checkpoint)

zerocore_add_test(torch SOURCES training_test.cpp lifetime_test.cpp refusals_test.cpp
                  LIBRARIES torch_optimizers zerocore::torch)

if(ZEROCORE_BUILD_EXAMPLES)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  add_test(NAME torch_gpt2 COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/gpt2_test.py)
  set_tests_properties(torch_gpt2 PROPERTIES ENVIRONMENT ZEROCORE_EXAMPLE_PROGRAMS=${PROJECT_BINARY_DIR}/examples)
endif()
