add_executable(torch_contender torch_contender.cpp)
target_include_directories(torch_contender PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(torch_contender PRIVATE zerocore::runtime zerocore::torch)
