zerocore_add_test(numeric SOURCES half_test.cpp kernels_test.cpp layout_test.cpp LABELS memory)

add_test(NAME numeric_pinned COMMAND numeric_test --test-case=*pinned*)
set_tests_properties(numeric_pinned PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)
