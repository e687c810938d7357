add_library(test_harness STATIC reference.cpp rig.cpp checks.cpp runtime_rig.cpp)
target_link_libraries(test_harness PUBLIC test_support)
set_target_properties(test_harness PROPERTIES UNITY_BUILD ON)

# Defines harness::compositions(). A program links this, or else its own list.
add_library(host_compositions STATIC host_compositions.cpp)
target_link_libraries(host_compositions PUBLIC test_harness)
zerocore_build_quickly(host_compositions)
