# The headers define nothing twice when two files include them all.
add_executable(links_twice EXCLUDE_FROM_ALL first.cpp second.cpp)
target_link_libraries(links_twice PRIVATE zerocore::checkpoint zerocore::mpi zerocore::muon zerocore::trace)
target_compile_options(links_twice PRIVATE -O0)

set(script_arguments ${CMAKE_CXX_COMPILER} ${PROJECT_SOURCE_DIR})
add_test(NAME compile_errors COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors ${script_arguments})
