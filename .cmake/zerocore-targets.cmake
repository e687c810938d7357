# The library's targets, for the source tree and for an installed copy alike. Dependencies are looked for by the project
# that uses the library, so an installed copy holds nothing of the machine that made it.
#
# The caller sets zerocore_include_dir and zerocore_kernels_dir,
# and calls zerocore_provide for each component.

set(zerocore_components checkpoint core cuda disk mpi muon nccl runtime torch trace)
option(ZEROCORE_OPENMP "Thread the host kernels with OpenMP, where the compiler has it" ON)
include(${CMAKE_CURRENT_LIST_DIR}/zerocore-libraries.cmake)

function(zerocore_add_target name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LINKS")
  add_library(zerocore::${name} INTERFACE IMPORTED ${zerocore_target_scope})
  target_include_directories(zerocore::${name} INTERFACE ${arg_INCLUDES})
  target_link_libraries(zerocore::${name} INTERFACE ${arg_LINKS})
endfunction()

# Sets zerocore_onednn to the library, or to nothing. oneDNN's own CMake package may ask for OpenCL's headers too.
function(zerocore_find_onednn)
  find_path(ZEROCORE_ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h)
  find_library(ZEROCORE_ONEDNN_LIBRARY dnnl)
  set(zerocore_onednn "" PARENT_SCOPE)
  if(ZEROCORE_ONEDNN_INCLUDE_DIR AND ZEROCORE_ONEDNN_LIBRARY)
    set(zerocore_onednn ${ZEROCORE_ONEDNN_LIBRARY} PARENT_SCOPE)
  endif()
endfunction()

# Defines zerocore::NAME if its dependencies are found, and otherwise says in zerocore_needs what they are.
function(zerocore_provide name)
  if(TARGET zerocore::${name})
    return()
  endif()

  if(name STREQUAL "zerocore")
    find_package(Threads QUIET)
    zerocore_add_target(zerocore INCLUDES ${zerocore_include_dir})
    target_compile_features(zerocore::zerocore INTERFACE cxx_std_20)
    if(Threads_FOUND)
      target_link_libraries(zerocore::zerocore INTERFACE Threads::Threads)
    endif()
    if(ZEROCORE_OPENMP)
      find_package(OpenMP QUIET COMPONENTS CXX)
    endif()
    if(ZEROCORE_OPENMP AND TARGET OpenMP::OpenMP_CXX)
      target_link_libraries(zerocore::zerocore INTERFACE OpenMP::OpenMP_CXX)
    endif()

  elseif(name STREQUAL "checkpoint")
    set(needs "nlohmann-json 3.9 and xxhash.h")
    find_package(nlohmann_json 3.9 QUIET)
    find_path(ZEROCORE_XXHASH_INCLUDE_DIR xxhash.h)
    if(nlohmann_json_FOUND AND ZEROCORE_XXHASH_INCLUDE_DIR)
      zerocore_add_target(checkpoint INCLUDES ${ZEROCORE_XXHASH_INCLUDE_DIR}
                          LINKS zerocore::zerocore nlohmann_json::nlohmann_json)
    endif()

  elseif(name STREQUAL "core")
    zerocore_add_core()

  elseif(name STREQUAL "cuda")
    set(needs "the CUDA Toolkit")
    find_package(CUDAToolkit QUIET)
    if(CUDAToolkit_FOUND)
      zerocore_add_target(cuda LINKS zerocore::zerocore CUDA::cudart)
      # CMake has no C++20 feature for nvcc before 3.25.2, and passes OpenMP's flag to C++ files only.
      target_compile_options(zerocore::cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
      if(ZEROCORE_OPENMP AND OpenMP_CXX_FLAGS)
        target_compile_options(zerocore::cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${OpenMP_CXX_FLAGS}>)
      endif()
    endif()

  elseif(name STREQUAL "disk")
    zerocore_add_target(disk LINKS zerocore::zerocore)

  elseif(name STREQUAL "mpi")
    set(needs "MPI")
    set(MPI_CXX_SKIP_MPICXX ON)
    find_package(MPI QUIET COMPONENTS CXX)
    if(MPI_CXX_FOUND)
      zerocore_add_target(mpi LINKS zerocore::zerocore MPI::MPI_CXX)
    endif()

  elseif(name STREQUAL "muon")
    set(needs "oneDNN for the host, or CUDA among the project's languages")
    zerocore_find_onednn()
    if(zerocore_onednn OR CMAKE_CUDA_COMPILER_LOADED)
      zerocore_add_target(muon LINKS zerocore::zerocore ${zerocore_onednn})
    endif()
    if(zerocore_onednn)
      target_include_directories(zerocore::muon INTERFACE ${ZEROCORE_ONEDNN_INCLUDE_DIR})
    endif()
    if(CMAKE_CUDA_COMPILER_LOADED)
      find_package(CUDAToolkit REQUIRED)
      zerocore_provide(cuda)
      target_link_libraries(zerocore::muon INTERFACE zerocore::cuda CUDA::cublas)
    endif()

  elseif(name STREQUAL "nccl")
    set(needs "the CUDA Toolkit and NCCL")
    find_package(CUDAToolkit QUIET)
    find_path(ZEROCORE_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_BIN_DIR}/../include)
    # NCCL's Python package has only the versioned name.
    find_library(ZEROCORE_NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${CUDAToolkit_BIN_DIR}/../lib)
    if(CUDAToolkit_FOUND AND ZEROCORE_NCCL_INCLUDE_DIR AND ZEROCORE_NCCL_LIBRARY)
      zerocore_add_target(nccl INCLUDES ${ZEROCORE_NCCL_INCLUDE_DIR}
                          LINKS zerocore::zerocore CUDA::cudart ${ZEROCORE_NCCL_LIBRARY})
    endif()

  elseif(name STREQUAL "runtime")
    zerocore_provide(core)
    zerocore_provide(checkpoint)
    set(needs "${zerocore_needs}")
    if(ZEROCORE_RUNTIME_CUDA)
      zerocore_provide(cuda)
      zerocore_provide(nccl)
      if(NOT TARGET zerocore::nccl OR NOT CMAKE_CUDA_COMPILER_LOADED)
        message(FATAL_ERROR "ZEROCORE_RUNTIME_CUDA needs the CUDA Toolkit, NCCL, and CUDA among the project's languages")
      endif()
    endif()
    if(TARGET zerocore::checkpoint)
      zerocore_add_runtime()
    endif()

  elseif(name STREQUAL "torch")
    # Looking for LibTorch changes a project's flags and languages, so that is left to the project.
    set(needs "LibTorch: call find_package(Torch) first")
    if(TARGET torch)
      zerocore_add_target(torch LINKS zerocore::zerocore torch)
    endif()

  elseif(name STREQUAL "trace")
    set(needs "nlohmann-json 3.9")
    find_package(nlohmann_json 3.9 QUIET)
    if(nlohmann_json_FOUND)
      zerocore_add_target(trace LINKS zerocore::zerocore nlohmann_json::nlohmann_json)
    endif()

  else()
    list(JOIN zerocore_components ", " known)
    set(needs "to be one of ${known}")
  endif()
  set(zerocore_needs "${needs}" PARENT_SCOPE)
endfunction()
