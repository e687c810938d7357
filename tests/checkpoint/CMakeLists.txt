zerocore_add_test(checkpoint
  SOURCES format_test.cpp resume_test.cpp weights_test.cpp
  LIBRARIES zerocore::checkpoint
  LABELS memory threads)
target_compile_definitions(checkpoint_test PRIVATE CHECKPOINT_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
