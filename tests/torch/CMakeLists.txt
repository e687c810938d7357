if(NOT ZEROCORE_TORCH)
  return()
endif()

# The models are tiny, and the arithmetic is in LibTorch's own libraries.
add_compile_options($<$<BOOL:${ZEROCORE_QUICK_BUILD}>:-O0>)

zerocore_add_test(torch LEVEL 0 SOURCES training_test.cpp lifetime_test.cpp refusals_test.cpp habits_test.cpp parallel_test.cpp programs_test.cpp
                  LIBRARIES zerocore::torch)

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
  add_executable(torch_from_deepspeed from_deepspeed.cpp)
  target_link_libraries(torch_from_deepspeed PRIVATE zerocore::runtime)
  add_test(NAME torch_deepspeed COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/deepspeed_test.py
                                        $<TARGET_FILE:torch_from_deepspeed>)
  set_tests_properties(torch_deepspeed PROPERTIES SKIP_RETURN_CODE 77)
  add_executable(torch_muon muon.cpp)
  target_link_libraries(torch_muon PRIVATE zerocore::runtime)
  add_test(NAME torch_muon COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/muon_test.py $<TARGET_FILE:torch_muon>)
  target_compile_definitions(torch_test PRIVATE TORCH_TEST_MUON)
  add_executable(torch_resume resume.cpp)
  target_link_libraries(torch_resume PRIVATE zerocore::runtime)
  add_test(NAME torch_convert COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/convert_test.py
                                      $<TARGET_FILE:torch_resume> --verbose)
  return()
endif()
if(ZEROCORE_BUILD_BENCHMARKS)
  add_test(NAME torch_race COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/race_test.py
                                   $<TARGET_FILE:torch_contender>)
endif()
foreach(case IN ITEMS cuda_placement cpu_placement auto_placement bf16)
  add_gpt2_test(gpt2_on_gpu_${case} OnGpus -k ${case})
endforeach()
