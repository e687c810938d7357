cmake_minimum_required(VERSION 3.22)
project(zerocore VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A header-only core for ZeRO sharding and mixed-precision training")

add_library(zerocore INTERFACE)
add_library(zerocore::zerocore ALIAS zerocore)
target_include_directories(zerocore INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(zerocore INTERFACE cxx_std_20)

find_package(Threads REQUIRED)
target_link_libraries(zerocore INTERFACE Threads::Threads)

option(ZEROCORE_OPENMP "Thread the host kernels with OpenMP, where the compiler has it" ON)
if(ZEROCORE_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  target_link_libraries(zerocore INTERFACE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endif()

# One target for each opt-in header, defined where its dependency is found.
function(zerocore_add_component name)
  add_library(zerocore_${name} INTERFACE)
  add_library(zerocore::${name} ALIAS zerocore_${name})
  target_link_libraries(zerocore_${name} INTERFACE zerocore ${ARGN})
endfunction()

# Looking for LibTorch changes a project's flags and languages, so it is done only on request.
option(ZEROCORE_TORCH "Find LibTorch, and build the tests and the example that need it" OFF)
if(ZEROCORE_TORCH)
  find_package(Torch 2.14 REQUIRED)
endif()
if(TARGET torch)
  zerocore_add_component(torch torch)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  zerocore_add_component(mpi MPI::MPI_CXX)
endif()

find_package(nlohmann_json 3.9 QUIET)
if(nlohmann_json_FOUND)
  zerocore_add_component(trace nlohmann_json::nlohmann_json)
endif()

find_path(ZEROCORE_XXHASH_INCLUDE_DIR xxhash.h)
if(nlohmann_json_FOUND AND ZEROCORE_XXHASH_INCLUDE_DIR)
  zerocore_add_component(checkpoint nlohmann_json::nlohmann_json)
  target_include_directories(zerocore_checkpoint SYSTEM INTERFACE $<BUILD_INTERFACE:${ZEROCORE_XXHASH_INCLUDE_DIR}>)
endif()

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  zerocore_add_component(cuda CUDA::cudart)
  target_include_directories(zerocore_cuda INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels>)
  # CMake has no C++20 feature for nvcc before 3.25.2, and passes OpenMP's flag to C++ files only.
  target_compile_options(zerocore_cuda INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;$<$<TARGET_EXISTS:OpenMP::OpenMP_CXX>:-Xcompiler=-fopenmp>>")

  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
  find_path(ZEROCORE_NCCL_INCLUDE_DIR nccl.h HINTS ${toolkit}/include)
  find_library(ZEROCORE_NCCL_LIBRARY nccl HINTS ${toolkit}/lib)
  if(ZEROCORE_NCCL_INCLUDE_DIR AND ZEROCORE_NCCL_LIBRARY)
    zerocore_add_component(nccl CUDA::cudart ${ZEROCORE_NCCL_LIBRARY})
    target_include_directories(zerocore_nccl SYSTEM INTERFACE $<BUILD_INTERFACE:${ZEROCORE_NCCL_INCLUDE_DIR}>)
  endif()
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

option(BUILD_TESTING "Build the tests" ON)
option(ZEROCORE_BUILD_EXAMPLES "Build the examples" ${BUILD_TESTING})
option(ZEROCORE_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(ZEROCORE_GPU "Build the GPU tests, example and benchmarks with nvcc, in place of the others" OFF)
option(ZEROCORE_WERROR "Treat warnings in the project's own programs as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(ZEROCORE_WARNINGS -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow -Wnon-virtual-dtor
                      $<$<BOOL:${ZEROCORE_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${ZEROCORE_WARNINGS}>")

if(ZEROCORE_GPU)
  enable_language(CUDA)
  if(NOT TARGET zerocore::nccl)
    message(FATAL_ERROR "NCCL was not found: install it, or name its folder in CMAKE_PREFIX_PATH")
  endif()
  set(strict -Werror=all-warnings -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warning-as-error)
  add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${ZEROCORE_WERROR}>>:${strict}>")
endif()

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
if(ZEROCORE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(ZEROCORE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
