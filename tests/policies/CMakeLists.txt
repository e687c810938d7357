zerocore_add_test(policies
  SOURCES conformance_test.cpp scaler_test.cpp storage_test.cpp norm_test.cpp observer_test.cpp sharding_test.cpp
          throwing_test.cpp first_values_test.cpp edges_test.cpp rounding_test.cpp
  LIBRARIES zerocore::trace)
# For the stand-in of NVTX. The CUDA stage of CI compiles <zerocore/nvtx.hpp> against the real header.
target_include_directories(policies_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
