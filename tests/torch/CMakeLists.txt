if(NOT ZEROCORE_TORCH)
  return()
endif()

add_library(torch_optimizers STATIC optimizers.cpp)
target_link_libraries(torch_optimizers PUBLIC zerocore::checkpoint)

zerocore_add_test(torch SOURCES training_test.cpp lifetime_test.cpp refusals_test.cpp
                  LIBRARIES torch_optimizers zerocore::torch)
