# The two compiled libraries. An installed copy holds their sources, so they are built by the project that links them,
# with that project's compiler.

set(zerocore_all_PRECISIONS bf16 f16 f32)
set(zerocore_all_MASTERS split f32 cast_on_gather split24 none)
set(zerocore_all_MOMENTS f32 compact)
set(zerocore_all_RULES adamw adam sgd lion lamb muon normuon)
set(zerocore_all_LOSSY_RULES ${zerocore_all_RULES}) # those that have kernels for the storages that round, too
foreach(list IN ITEMS PRECISIONS MASTERS MOMENTS RULES LOSSY_RULES)
  set(ZEROCORE_RUNTIME_${list} "" CACHE STRING "Those of ${zerocore_all_${list}} that zerocore::runtime has kernels for; empty for all")
endforeach()
option(ZEROCORE_RUNTIME_CUDA "Give zerocore::runtime the GPU's kernels. It then needs nvcc and NCCL" OFF)

# Defines the static library zerocore_NAME, and zerocore::NAME for it.
function(zerocore_add_library name)
  list(TRANSFORM ARGN PREPEND ${zerocore_kernels_dir}/)
  add_library(zerocore_${name} STATIC EXCLUDE_FROM_ALL ${ARGN})
  # Not an alias, so that a project can export a library of its own that links it.
  add_library(zerocore::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(zerocore::${name} INTERFACE zerocore_${name})
  set_target_properties(zerocore_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  # Unoptimised kernels are many times slower, and a debug build has no need to step through them.
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  if(NOT "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}}" MATCHES "(^| )-O")
    target_compile_options(zerocore_${name} PRIVATE -O2)
  endif()
endfunction()

# Adds to a library the file NAME.cpp, which includes some headers. The macro DEFINES makes those bring their .ipp files.
function(zerocore_compile_headers target name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DEFINES" "HEADERS")
  list(TRANSFORM arg_HEADERS REPLACE ".+" "#include <zerocore/\\0>")
  if(arg_DEFINES)
    list(PREPEND arg_HEADERS "#define ${arg_DEFINES}")
  endif()
  list(JOIN arg_HEADERS "\n" content)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/zerocore_sources/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "${content}\n" @ONLY)
  target_sources(${target} PRIVATE ${source})
endfunction()

function(zerocore_add_core)
  zerocore_add_library(core default_kernels.cpp)
  zerocore_compile_headers(zerocore_core core DEFINES ZEROCORE_DETAIL_DEFINES_CORE
                           HEADERS zerocore.hpp binding/matrix_phase.hpp binding/step_queue.hpp placement/state_file.hpp)
  target_compile_definitions(zerocore_core PUBLIC ZEROCORE_DETAIL_COMPILED)
  target_link_libraries(zerocore_core PUBLIC zerocore::zerocore)
endfunction()

# Adds to a target the files that instantiate each rule's kernels, for the host (void) or for CudaDevice.
function(zerocore_add_rule_sources target gpu extension)
  if(NOT gpu STREQUAL "void")
    set(prelude "#include <zerocore/kernels/cuda/cuda_device.cuh>")
  endif()
  get_target_property(rules zerocore_runtime ZEROCORE_RULES)
  foreach(rule IN LISTS rules)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/zerocore_sources/${rule}_${gpu}.${extension})
    configure_file(${zerocore_kernels_dir}/rule.cpp.in ${source} @ONLY)
    target_sources(${target} PRIVATE ${source})
  endforeach()
  get_target_property(built zerocore_runtime ZEROCORE_BUILT)
  target_compile_definitions(${target} PRIVATE ${built})
  target_include_directories(${target} PRIVATE ${zerocore_kernels_dir})
endfunction()

function(zerocore_add_runtime)
  set(built "")
  foreach(list IN ITEMS PRECISIONS MASTERS MOMENTS RULES LOSSY_RULES)
    if(NOT ZEROCORE_RUNTIME_${list})
      set(ZEROCORE_RUNTIME_${list} ${zerocore_all_${list}})
    endif()
    list(REMOVE_DUPLICATES ZEROCORE_RUNTIME_${list})
    foreach(name IN LISTS ZEROCORE_RUNTIME_${list})
      if(NOT name IN_LIST zerocore_all_${list})
        message(FATAL_ERROR "ZEROCORE_RUNTIME_${list} has '${name}', which is none of ${zerocore_all_${list}}")
      endif()
    endforeach()
    list(JOIN ZEROCORE_RUNTIME_${list} "+" names) # nvcc would split a definition at its commas
    list(APPEND built "ZEROCORE_DETAIL_BUILT_${list}=\"${names}\"")
  endforeach()

  if(ZEROCORE_RUNTIME_CUDA)
    zerocore_add_library(runtime host_kernels.cpp host_products.cpp gpu.cu gpu_kernels.cu)
  else()
    zerocore_add_library(runtime host_kernels.cpp host_products.cpp no_gpu.cpp)
  endif()
  set_target_properties(zerocore_runtime PROPERTIES ZEROCORE_RULES "${ZEROCORE_RUNTIME_RULES}" ZEROCORE_BUILT "${built}")
  zerocore_compile_headers(zerocore_runtime runtime DEFINES ZEROCORE_DETAIL_DEFINES_CHECKPOINTS
                           HEADERS checkpoint/calls.ipp runtime/deepspeed/reader.ipp runtime/any_optimizer.ipp
                                   runtime/best_config.ipp)
  target_compile_definitions(zerocore_runtime PUBLIC ZEROCORE_DETAIL_COMPILED_CHECKPOINTS)
  target_link_libraries(zerocore_runtime PUBLIC zerocore_core zerocore::checkpoint)

  if(ZEROCORE_RUNTIME_RULES MATCHES "muon")
    zerocore_find_onednn()
    if(zerocore_onednn)
      # On this file alone, so that builds which find another oneDNN share the other objects.
      set(folder $<FILTER:${ZEROCORE_ONEDNN_INCLUDE_DIR},EXCLUDE,^/usr/include$>)
      set_source_files_properties(${zerocore_kernels_dir}/host_products.cpp PROPERTIES
                                  COMPILE_DEFINITIONS ZEROCORE_DETAIL_ONEDNN COMPILE_OPTIONS $<$<BOOL:${folder}>:-isystem${folder}>)
      target_link_libraries(zerocore_runtime PRIVATE ${zerocore_onednn})
    endif()
  endif()
  zerocore_add_rule_sources(zerocore_runtime void cpp)
  if(ZEROCORE_RUNTIME_CUDA)
    zerocore_add_rule_sources(zerocore_runtime CudaDevice cu)
    target_link_libraries(zerocore_runtime PRIVATE zerocore::cuda zerocore::nccl CUDA::cublas)
  endif()
endfunction()
