add_library(cuda_stand_in STATIC stand_in/world.cpp stand_in/runtime.cpp stand_in/nccl.cpp)
target_include_directories(cuda_stand_in BEFORE PUBLIC stand_in)
set_target_properties(cuda_stand_in PROPERTIES UNITY_BUILD ON)

zerocore_add_test(stand_in SOURCES stand_in_runtime_test.cpp stand_in_nccl_test.cpp LIBRARIES cuda_stand_in)
