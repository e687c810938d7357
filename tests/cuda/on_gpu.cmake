# The same suites on the real runtime. Only gpus.cpp goes through nvcc, so each program mixes g++ and nvcc files.
set_source_files_properties(gpus.cpp PROPERTIES LANGUAGE CUDA)
target_link_libraries(cuda_compositions PRIVATE zerocore::cuda PUBLIC zerocore::nccl)
target_compile_options(cuda_compositions PRIVATE --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})

zerocore_add_test(cuda SOURCES training_test.cpp LIBRARIES cuda_compositions)
zerocore_add_test(cuda_engine SOURCES $<TARGET_OBJECTS:engine_suites> LIBRARIES cuda_compositions)

# What can be checked with the Toolkit alone.
add_executable(no_driver_test no_driver_test.cpp)
target_link_libraries(no_driver_test PRIVATE test_main cuda_compositions)
add_custom_target(cuda_checks DEPENDS no_driver_test)

add_test(NAME no_driver COMMAND no_driver_test)
add_test(NAME ptx COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/check_ptx.py ${CMAKE_CURRENT_BINARY_DIR})
find_package(CUDAToolkit REQUIRED)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE toolkit_includes)
add_test(NAME stand_in_declarations COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stand_in/check_declarations
                                            ${CMAKE_CXX_COMPILER} ${toolkit_includes} -I${ZEROCORE_NCCL_INCLUDE_DIR})
set_tests_properties(no_driver ptx stand_in_declarations PROPERTIES LABELS toolkit)
set_tests_properties(no_driver PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
