zerocore_add_test(shortage SOURCES shortage_test.cpp disk_test.cpp pool_test.cpp LIBRARIES host_compositions LABELS memory threads)
