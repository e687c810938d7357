find_package(benchmark REQUIRED)

if(ZEROCORE_GPU)
  add_subdirectory(cuda)
  return()
endif()

# Each NAME.cpp here is the program NAME_bench.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name}_bench ${source})
  target_include_directories(${name}_bench PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name}_bench PRIVATE zerocore::checkpoint benchmark::benchmark_main)
endforeach()

if(TARGET zerocore::mpi)
  add_executable(contender peers/contender.cpp)
  target_include_directories(contender PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(contender PRIVATE zerocore::mpi zerocore::checkpoint)
endif()
