# These suites loop over harness::compositions(), so any program that defines it can link and run them.
add_library(engine_suites OBJECT
            absent_gradients_test.cpp accumulation_test.cpp agreement_test.cpp determinism_test.cpp memory_test.cpp
            misuse_test.cpp non_finite_weights_test.cpp norm_test.cpp offload_test.cpp overflow_test.cpp owners_test.cpp quantised_test.cpp several_optimizers_test.cpp
            stages_test.cpp step_endings_test.cpp traffic_test.cpp
            programs_test.cpp programs/draw.cpp programs/perform.cpp programs/print.cpp)
target_link_libraries(engine_suites PUBLIC test_harness)
set_target_properties(engine_suites PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(quick_level STREQUAL -O0) # They run for longer than they compile.
  target_compile_options(engine_suites PRIVATE -O1)
else()
  zerocore_build_quickly(engine_suites)
endif()

zerocore_add_test(engine SOURCES $<TARGET_OBJECTS:engine_suites> api_test.cpp model_test.cpp soak_test.cpp
                  LIBRARIES host_compositions LABELS memory threads)
