add_executable(cuda_example main.cu ../gpt/corpus.cpp)
target_link_libraries(cuda_example PRIVATE example_common zerocore::cuda zerocore::nccl zerocore::mpi CUDA::cublas)
target_compile_definitions(cuda_example PRIVATE ZEROCORE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_target_properties(cuda_example PROPERTIES OUTPUT_NAME cuda)
