zerocore_add_test(numeric SOURCES half_test.cpp kernels_test.cpp layout_test.cpp LABELS memory)
