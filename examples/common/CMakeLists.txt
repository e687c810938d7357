find_package(MPI REQUIRED COMPONENTS CXX)
find_package(cxxopts REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(example_common STATIC flags.cpp job.cpp progress.cpp report.cpp step_log.cpp stop.cpp text.cpp)
target_include_directories(example_common PUBLIC ..)
target_link_libraries(example_common PUBLIC zerocore::runtime PRIVATE MPI::MPI_CXX cxxopts::cxxopts nlohmann_json::nlohmann_json)

# None of this is on a hot path, and a first run waits for it to compile.
set_target_properties(example_common PROPERTIES UNITY_BUILD ON)
target_compile_options(example_common PRIVATE -O0)
target_compile_definitions(example_common PRIVATE CXXOPTS_NO_REGEX)
