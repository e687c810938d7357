# cuda_compositions defines harness::compositions() as CudaDevice and NcclComm under each placement.
add_library(cuda_compositions STATIC gpus.cpp)

if(ZEROCORE_GPU)
  target_link_libraries(cuda_compositions PUBLIC test_harness)
  include(on_gpu.cmake)
  return()
endif()

add_subdirectory(stand_in)
target_link_libraries(cuda_compositions PUBLIC cuda_stand_in test_harness)
# Unoptimised, the simulated GPU is too slow, and with UBSan its optimised kernels are slow to compile.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize=address")
  target_compile_options(cuda_stand_in PRIVATE -O1)
  target_compile_options(cuda_compositions PRIVATE -O1 -fno-sanitize=undefined,float-cast-overflow)
endif()

# The linker keeps the first copy of each kernel, which should be the optimised one.
zerocore_add_test(cuda LEVEL 0 LIBRARIES cuda_compositions LABELS memory
                  SOURCES $<TARGET_OBJECTS:cuda_compositions> stand_in_runtime_test.cpp stand_in_nccl_test.cpp training_test.cpp placement_test.cpp
                          auto_placement_test.cpp failure_test.cpp lost_wait_test.cpp cost_test.cpp
                          watchdog_test.cpp kernels_test.cpp program_test.cpp rules_test.cpp offload_test.cpp
                          queued_steps_test.cpp steady_cost_test.cpp)
target_include_directories(cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
zerocore_add_test(cuda_engine SOURCES $<TARGET_OBJECTS:engine_suites> LIBRARIES cuda_compositions LABELS memory)
if(ZEROCORE_EVERY_COMPOSITION)
  set_tests_properties(cuda_engine PROPERTIES ENVIRONMENT ZEROCORE_PROGRAMS=200)
endif()

zerocore_add_test(cuda_example LEVEL 0 SOURCES example_test.cpp LIBRARIES cuda_stand_in)
target_include_directories(cuda_example_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
