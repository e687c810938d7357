# The headers define nothing twice when two files include them all.
add_executable(links_twice EXCLUDE_FROM_ALL first.cpp second.cpp)
target_link_libraries(links_twice PRIVATE zerocore::checkpoint zerocore::mpi zerocore::muon zerocore::trace)
target_compile_options(links_twice PRIVATE -O0)

# The other tests link the compiled library. This program trains, saves and loads from the headers alone.
add_executable(from_headers EXCLUDE_FROM_ALL ../compatibility/1.0/checkpoints.cpp)
target_link_libraries(from_headers PRIVATE zerocore::checkpoint)
target_compile_options(from_headers PRIVATE -O0)

set(script_arguments ${CMAKE_CXX_COMPILER} ${PROJECT_SOURCE_DIR})
add_test(NAME compile_errors COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors ${script_arguments})
