# The same suites on the real runtime. Only the files that launch kernels go through nvcc, so each program mixes g++ and
# nvcc files.
add_library(cuda_kernel_suites OBJECT kernels_test.cpp program_test.cpp rules_test.cpp)
target_link_libraries(cuda_kernel_suites PUBLIC test_support zerocore::muon)
set_source_files_properties(gpus.cpp kernels_test.cpp program_test.cpp rules_test.cpp PROPERTIES LANGUAGE CUDA)
set_source_files_properties(program_test.cpp PROPERTIES COMPILE_OPTIONS "-O2;-Werror=all-warnings")
set_property(TARGET cuda_compositions APPEND PROPERTY CUDA_ARCHITECTURES ${ZEROCORE_SECOND_ARCHITECTURE})
foreach(target IN ITEMS cuda_compositions cuda_kernel_suites)
  target_link_libraries(${target} PRIVATE zerocore::cuda PUBLIC zerocore::nccl)
  target_compile_options(${target} PRIVATE --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})
endforeach()

zerocore_add_test(cuda SOURCES training_test.cpp queued_steps_test.cpp $<TARGET_OBJECTS:cuda_kernel_suites> LIBRARIES cuda_compositions zerocore::muon)
zerocore_add_test(cuda_engine SOURCES $<TARGET_OBJECTS:engine_suites> LIBRARIES cuda_compositions)
set_tests_properties(cuda_engine PROPERTIES ENVIRONMENT ZEROCORE_PROGRAMS=200)

find_package(MPI REQUIRED COMPONENTS CXX)
add_executable(cuda_processes_test ../comm/processes_test.cpp processes_on_one_gpu.cpp)
target_link_libraries(cuda_processes_test PRIVATE test_main cuda_compositions zerocore::mpi)
zerocore_add_process_tests(cuda cuda_processes_test)

zerocore_add_test(cuda_runtime SOURCES ../runtime/gpu_test.cpp LIBRARIES zerocore::nccl)
target_compile_definitions(cuda_runtime_test PRIVATE RUNTIME_TEST_ON_GPU)

add_custom_target(gpu_tests DEPENDS cuda_test cuda_runtime_test cuda_engine_test cuda_processes_test)

# What can be checked with the Toolkit alone.
add_executable(no_driver_test no_driver_test.cpp)
target_link_libraries(no_driver_test PRIVATE test_main cuda_compositions)
add_custom_target(cuda_checks DEPENDS no_driver_test cuda_kernel_suites)

find_package(CUDAToolkit REQUIRED)
add_test(NAME no_driver COMMAND no_driver_test)
add_test(NAME ptx COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/check_ptx.py ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME kernel_sizes COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/check_kernels.py ${CUDAToolkit_BIN_DIR}/ptxas
                                   ${CMAKE_CURRENT_BINARY_DIR})
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE toolkit_includes)
add_test(NAME stand_in_declarations COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stand_in/check_declarations
                                            ${CMAKE_CXX_COMPILER} ${toolkit_includes} -I${ZEROCORE_NCCL_INCLUDE_DIR})
set_tests_properties(no_driver ptx kernel_sizes stand_in_declarations PROPERTIES LABELS toolkit)
set_tests_properties(no_driver PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
