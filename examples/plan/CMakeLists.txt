add_executable(plan main.cpp)
target_link_libraries(plan PRIVATE zerocore::checkpoint)
target_compile_options(plan PRIVATE -O1)
