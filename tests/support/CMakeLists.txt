add_library(test_harness STATIC reference.cpp rig.cpp checks.cpp runtime_rig.cpp)
target_link_libraries(test_harness PUBLIC test_support)
set_target_properties(test_harness PROPERTIES UNITY_BUILD ON)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O0 -fsanitize") # The reference does much of the suites' arithmetic.
  target_compile_options(test_harness PRIVATE -O1)
endif()

# Defines harness::compositions(). A program links this, or else its own list.
add_library(host_compositions STATIC host_compositions.cpp)
target_link_libraries(host_compositions PUBLIC test_harness)
zerocore_build_quickly(host_compositions)
