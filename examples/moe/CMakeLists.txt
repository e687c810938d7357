find_package(Eigen3 3.4 REQUIRED NO_MODULE)

add_executable(moe main.cpp ../gpt/corpus.cpp)
target_link_libraries(moe PRIVATE example_common zerocore::mpi zerocore::trace Eigen3::Eigen)
target_compile_definitions(moe PRIVATE EIGEN_NO_DEBUG ZEROCORE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(moe PRIVATE $<$<BOOL:${ZEROCORE_QUICK_BUILD}>:-O1>)
set_target_properties(moe PROPERTIES UNITY_BUILD ON)
