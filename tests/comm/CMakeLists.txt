zerocore_add_test(thread_comm SOURCES threads_test.cpp waits_test.cpp LIBRARIES host_compositions LABELS memory threads)

find_package(MPI REQUIRED COMPONENTS CXX)
add_executable(mpi_test mpi_training_test.cpp mpi_faults_test.cpp mpi_levels_test.cpp processes_test.cpp
               processes_on_host.cpp)
target_link_libraries(mpi_test PRIVATE test_main test_harness zerocore::mpi)
zerocore_build_quickly(mpi_test)
set_target_properties(mpi_test PROPERTIES UNITY_BUILD ON)

add_test(NAME mpi_training COMMAND ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:mpi_test> --test-suite=training)
set_tests_properties(mpi_training PROPERTIES PROCESSORS 2 TIMEOUT 150)

zerocore_add_process_tests(mpi mpi_test)

foreach(level IN ITEMS MULTIPLE SERIALIZED FUNNELED)
  add_test(NAME mpi_thread_${level} COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:mpi_test> --test-case=*_${level}*)
  set_tests_properties(mpi_thread_${level} PROPERTIES ENVIRONMENT "OMPI_MCA_btl=self,tcp;OMPI_MCA_btl_tcp_if_include=lo"
                       PROCESSORS 2 TIMEOUT 150 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endforeach()

# With recovery on, Open MPI lets the other processes live when one fails, so it is the library that has to end them.
foreach(fate IN ITEMS throws exits killed stalls)
  add_test(NAME mpi_rank_${fate} COMMAND ${MPIEXEC_EXECUTABLE} -n 13 $<TARGET_FILE:mpi_test> --test-case=*that*${fate}*)
  set_tests_properties(mpi_rank_${fate} PROPERTIES ENVIRONMENT OMPI_MCA_orte_enable_recovery=1 PROCESSORS 2 TIMEOUT 150
                       PASS_REGULAR_EXPRESSION "outlived every victim.*outlived every victim"
                       FAIL_REGULAR_EXPRESSION "FAILURE!")
endforeach()
