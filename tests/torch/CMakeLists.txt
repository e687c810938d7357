if(NOT ZEROCORE_TORCH)
  return()
endif()

add_library(torch_optimizers STATIC optimizers.cpp)
target_link_libraries(torch_optimizers PUBLIC zerocore::checkpoint)
target_include_directories(torch_optimizers PUBLIC ${PROJECT_SOURCE_DIR}/examples)

zerocore_add_test(torch SOURCES training_test.cpp lifetime_test.cpp refusals_test.cpp habits_test.cpp programs_test.cpp
                  LIBRARIES torch_optimizers zerocore::torch)

if(NOT ZEROCORE_BUILD_EXAMPLES)
  return()
endif()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
function(add_gpt2_test name)
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/gpt2_test.py ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ZEROCORE_EXAMPLE_PROGRAMS=${PROJECT_BINARY_DIR}/examples)
endfunction()

if(NOT ZEROCORE_GPU)
  add_gpt2_test(torch_gpt2 OnCpus)
  return()
endif()
if(ZEROCORE_BUILD_BENCHMARKS)
  add_test(NAME torch_race COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/race_test.py
                                   $<TARGET_FILE:torch_contender>)
endif()
foreach(case IN ITEMS cuda_placement cpu_placement auto_placement bf16)
  add_gpt2_test(gpt2_on_gpu_${case} OnGpus -k ${case})
endforeach()
