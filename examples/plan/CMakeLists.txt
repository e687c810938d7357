add_executable(plan main.cpp)
target_link_libraries(plan PRIVATE zerocore::runtime)
target_compile_options(plan PRIVATE -O0)
