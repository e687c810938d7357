add_library(cuda_stand_in STATIC stand_in/world.cpp stand_in/runtime.cpp stand_in/nccl.cpp stand_in/cublas.cpp)
target_include_directories(cuda_stand_in BEFORE PUBLIC stand_in ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(cuda_stand_in PUBLIC zerocore::zerocore)
set_target_properties(cuda_stand_in PROPERTIES UNITY_BUILD ON)

zerocore_add_test(stand_in SOURCES stand_in_runtime_test.cpp stand_in_nccl_test.cpp LIBRARIES cuda_stand_in)

# Defines harness::compositions() as CudaDevice and NcclComm under each placement, on the stand-in.
add_library(cuda_compositions STATIC gpus.cpp)
target_link_libraries(cuda_compositions PUBLIC cuda_stand_in test_harness)

zerocore_add_test(cuda SOURCES training_test.cpp LIBRARIES cuda_compositions)
