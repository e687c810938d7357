find_package(Eigen3 3.4 REQUIRED NO_MODULE)

add_library(gpt_model STATIC model.cpp)
target_include_directories(gpt_model PUBLIC ..)
target_link_libraries(gpt_model PRIVATE Eigen3::Eigen)

# Eigen picks its instruction set at compile time; zerocore's own kernels need no such flag. With AVX-512, g++ 12
# warns about the deliberately undefined vectors in its own intrinsics.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native ZEROCORE_HAS_MARCH_NATIVE)
target_compile_options(gpt_model PRIVATE $<$<BOOL:${ZEROCORE_HAS_MARCH_NATIVE}>:-march=native>
                       "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
target_compile_definitions(gpt_model PRIVATE EIGEN_NO_DEBUG)

add_executable(gpt main.cpp corpus.cpp recipe.cpp)
target_link_libraries(gpt PRIVATE gpt_model example_common zerocore::mpi zerocore::trace)
target_compile_definitions(gpt PRIVATE ZEROCORE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_target_properties(gpt PROPERTIES UNITY_BUILD ON)
