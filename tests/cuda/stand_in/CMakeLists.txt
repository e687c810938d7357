add_library(cuda_stand_in STATIC world.cpp runtime.cpp graphs.cpp nccl.cpp cublas.cpp)
# Link it before any zerocore target: two of its headers take the place of the library's.
target_include_directories(cuda_stand_in BEFORE PUBLIC .)
target_link_libraries(cuda_stand_in PUBLIC zerocore::zerocore)
set_target_properties(cuda_stand_in PROPERTIES UNITY_BUILD ON)
