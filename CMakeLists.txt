cmake_minimum_required(VERSION 3.22)

file(STRINGS include/zerocore/version.hpp version REGEX "^#define ZEROCORE_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(zerocore VERSION ${version} LANGUAGES CXX
        DESCRIPTION "A header-only core for ZeRO sharding and mixed-precision training")

option(ZEROCORE_TORCH "Find LibTorch, and build the tests and the example that need it" OFF)
set(ZEROCORE_PYTORCH "" CACHE PATH "With ZEROCORE_TORCH, the folder of a Python torch package for CUDA to take it from")
if(ZEROCORE_TORCH AND ZEROCORE_PYTORCH)
  include(.cmake/pytorch.cmake)
elseif(ZEROCORE_TORCH)
  find_package(Torch 2.11 REQUIRED)
endif()

if(PROJECT_IS_TOP_LEVEL)
  option(ZEROCORE_GPU "Build the GPU tests, examples and benchmarks with nvcc, in place of the others" OFF)
  if(ZEROCORE_GPU)
    set(ZEROCORE_RUNTIME_CUDA ON)
  endif()
endif()
if(ZEROCORE_RUNTIME_CUDA)
  enable_language(CUDA)
endif()

set(zerocore_include_dir ${PROJECT_SOURCE_DIR}/include)
set(zerocore_kernels_dir ${PROJECT_SOURCE_DIR}/kernels)
set(zerocore_target_scope GLOBAL)
include(.cmake/zerocore-targets.cmake)
foreach(component IN ITEMS zerocore ${zerocore_components})
  zerocore_provide(${component})
endforeach()

option(ZEROCORE_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})
if(ZEROCORE_INSTALL)
  include(.cmake/install.cmake)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# Users see the headers as system headers, but the project's own programs get their warnings.
foreach(target IN ITEMS zerocore::zerocore zerocore::core zerocore::cuda zerocore::runtime)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES IMPORTED_NO_SYSTEM ON)
  endif()
endforeach()

option(BUILD_TESTING "Build the tests" ON)
option(ZEROCORE_BUILD_EXAMPLES "Build the examples" ${BUILD_TESTING})
option(ZEROCORE_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(ZEROCORE_QUICK_BUILD "Optimise only the code that the tests and the examples spend their time in" OFF)
option(ZEROCORE_WERROR "Treat warnings in the project's own programs as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(ZEROCORE_WARNINGS -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow -Wnon-virtual-dtor
                      $<$<BOOL:${ZEROCORE_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${ZEROCORE_WARNINGS}>")

if(ZEROCORE_GPU OR ZEROCORE_RUNTIME_CUDA)
  set(strict -Werror=all-warnings -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warning-as-error)
  add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${ZEROCORE_WERROR}>>:${strict}>")
endif()

get_directory_property(options COMPILE_OPTIONS)
foreach(target IN ITEMS zerocore_core zerocore_runtime) # which were defined before these were set
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE ${options})
    set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF EXPORT_COMPILE_COMMANDS ON)
  endif()
endforeach()

if(ZEROCORE_QUICK_BUILD)
  set(generated ${PROJECT_BINARY_DIR}/zerocore_sources)
  set_source_files_properties(${generated}/core.cpp ${generated}/runtime.cpp PROPERTIES COMPILE_OPTIONS -Og)
  # The kernels' files then share their parsing. A unity build would name them by their paths, which differ between
  # build folders, so ccache could not share the object.
  get_target_property(kernels zerocore_runtime SOURCES)
  list(FILTER kernels INCLUDE REGEX "(host_kernels|_void).cpp$")
  set_source_files_properties(${kernels} PROPERTIES HEADER_FILE_ONLY ON)
  list(TRANSFORM kernels REPLACE ".*/(.*)" "#include \"\\1\"")
  list(JOIN kernels "\n" content)
  file(CONFIGURE OUTPUT ${generated}/all_kernels.cpp CONTENT "${content}\n")
  target_sources(zerocore_runtime PRIVATE ${generated}/all_kernels.cpp)
endif()

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
if(ZEROCORE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(ZEROCORE_PYTHON_SUFFIX) # from examples/python/setup.py
  add_subdirectory(examples/python)
endif()
if(ZEROCORE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
