# These suites loop over harness::compositions(), so any program that defines it can link and run them.
add_library(engine_suites OBJECT stages_test.cpp programs_test.cpp programs/draw.cpp programs/perform.cpp programs/print.cpp)
target_link_libraries(engine_suites PUBLIC test_harness)
set_target_properties(engine_suites PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

zerocore_add_test(engine SOURCES $<TARGET_OBJECTS:engine_suites> LIBRARIES host_compositions LABELS memory threads)
