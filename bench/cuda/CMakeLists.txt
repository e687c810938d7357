add_executable(cuda_bench bench.cu)
target_include_directories(cuda_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cuda_bench PRIVATE zerocore::cuda benchmark::benchmark)
