# The other tests link the compiled library. This program trains, saves and loads from the headers alone. Both of its files
# include them all, which shows that they define nothing twice.
add_executable(from_headers EXCLUDE_FROM_ALL ../compatibility/1.0/checkpoints.cpp second.cpp)
target_link_libraries(from_headers PRIVATE zerocore::checkpoint zerocore::mpi zerocore::muon zerocore::trace)
target_compile_options(from_headers PRIVATE -O0 -include ${CMAKE_CURRENT_SOURCE_DIR}/everything.hpp)

set(script_arguments ${CMAKE_CXX_COMPILER} ${PROJECT_SOURCE_DIR})
add_test(NAME compile_errors COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors ${script_arguments})
