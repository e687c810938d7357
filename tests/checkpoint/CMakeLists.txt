# Compiled once, and linked with the host's compositions and with the stand-in GPU's.
add_library(checkpoint_cases OBJECT background_test.cpp contents_test.cpp continuing_test.cpp crash_test.cpp
            damage_test.cpp edges_test.cpp format_test.cpp fuzz_test.cpp parts_test.cpp python_test.cpp resume_test.cpp
            series_programs_test.cpp series_test.cpp weights_test.cpp)
target_link_libraries(checkpoint_cases PUBLIC zerocore::checkpoint test_harness)
target_compile_definitions(checkpoint_cases PRIVATE CHECKPOINT_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
zerocore_build_quickly(checkpoint_cases)
set_target_properties(checkpoint_cases PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

zerocore_add_test(checkpoint SOURCES $<TARGET_OBJECTS:checkpoint_cases> LIBRARIES host_compositions
                  LABELS memory threads)

add_executable(checkpoint_cuda_test)
target_link_libraries(checkpoint_cuda_test PRIVATE checkpoint_cases test_main cuda_compositions)
add_test(NAME checkpoint_cuda COMMAND checkpoint_cuda_test "--test-suite=every composition")

add_test(NAME checkpoint_needs_hooks
         COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -DZEROCORE_DETAIL_COMPILED -DZEROCORE_DETAIL_COMPILED_CHECKPOINTS
                 "-I$<JOIN:$<TARGET_PROPERTY:zerocore::checkpoint,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
                 ${CMAKE_CURRENT_SOURCE_DIR}/without_hook.cpp
         COMMAND_EXPAND_LISTS)
set_tests_properties(checkpoint_needs_hooks PROPERTIES PASS_REGULAR_EXPRESSION "This scaler has state")
