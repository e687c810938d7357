add_executable(gpt2 main.cpp)
target_link_libraries(gpt2 PRIVATE example_common zerocore::checkpoint zerocore::mpi zerocore::torch zerocore::trace)
