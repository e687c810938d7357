zerocore_add_test(numeric LEVEL 2 SOURCES half_test.cpp kernels_test.cpp layout_test.cpp LABELS memory)

add_test(NAME numeric_pinned COMMAND numeric_test --test-case=*pinned*)
set_tests_properties(numeric_pinned PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)

add_executable(fast_math fast_math.cpp)
target_link_libraries(fast_math PRIVATE zerocore::runtime)
target_compile_options(fast_math PRIVATE -Ofast)
target_link_options(fast_math PRIVATE -Ofast)
add_test(NAME fast_math COMMAND fast_math)
