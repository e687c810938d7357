if(NOT ZEROCORE_BUILD_EXAMPLES)
  return()
endif()

zerocore_add_test(gpt_gradient SOURCES gpt_gradient_test.cpp LIBRARIES gpt_model)

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME gpt_run COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/gpt_run_test.py)
set_tests_properties(gpt_run PROPERTIES ENVIRONMENT ZEROCORE_EXAMPLE_PROGRAMS=${PROJECT_BINARY_DIR}/examples
                     PROCESSORS 2 TIMEOUT 600)

foreach(name IN ITEMS cuda_run moe_run plan_run)
  add_test(NAME ${name} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ZEROCORE_EXAMPLE_PROGRAMS=${PROJECT_BINARY_DIR}/examples)
endforeach()
