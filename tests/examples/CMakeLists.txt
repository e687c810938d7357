if(NOT ZEROCORE_BUILD_EXAMPLES)
  return()
endif()

zerocore_add_test(gpt_gradient SOURCES gpt_gradient_test.cpp LIBRARIES gpt_model)
