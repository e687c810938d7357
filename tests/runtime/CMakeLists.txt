zerocore_add_test(runtime SOURCES any_optimizer_test.cpp deepspeed_test.cpp forecast_test.cpp small_state_test.cpp LIBRARIES test_harness LABELS memory)
target_include_directories(runtime_test PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_compile_definitions(runtime_test PRIVATE RUNTIME_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

# Apart, because a linker may keep a test's unoptimised copy of a kernel in place of the library's.
zerocore_add_test(drift SOURCES drift_test.cpp LIBRARIES test_harness)

# The library's GPU files, on the stand-in. A program that links them first does not take the library's refusal.
add_library(runtime_on_stand_in OBJECT on_stand_in.cpp)
zerocore_add_rule_sources(runtime_on_stand_in CudaDevice cpp)
target_include_directories(runtime_on_stand_in PRIVATE ../cuda/stand_in $<TARGET_PROPERTY:zerocore_runtime,INCLUDE_DIRECTORIES>)
target_link_libraries(runtime_on_stand_in PUBLIC cuda_stand_in zerocore::runtime)
target_compile_options(runtime_on_stand_in PRIVATE -O0)
set_target_properties(runtime_on_stand_in PROPERTIES UNITY_BUILD ON)

zerocore_add_test(runtime_cuda SOURCES gpu_test.cpp LIBRARIES runtime_on_stand_in)
