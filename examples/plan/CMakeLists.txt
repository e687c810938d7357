add_executable(plan main.cpp)
target_link_libraries(plan PRIVATE zerocore::runtime)
target_compile_options(plan PRIVATE -O0)
target_compile_definitions(plan PRIVATE CXXOPTS_NO_REGEX)
