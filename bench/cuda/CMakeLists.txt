foreach(name bench contender)
  add_executable(cuda_${name} ${name}.cu)
  target_include_directories(cuda_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(cuda_${name} PRIVATE zerocore::cuda benchmark::benchmark)
endforeach()
target_link_libraries(cuda_contender PRIVATE zerocore::core) # The other has nvcc compile the engine too.
