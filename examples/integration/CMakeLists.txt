# Each checks its own result. They are too small to gain from optimisation, which would double their time to build.
foreach(name autograd flat_buffer static_graph)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE zerocore::runtime)
  target_compile_options(${name} PRIVATE -O0)
  if(BUILD_TESTING)
    add_test(NAME integration_${name} COMMAND ${name})
  endif()
endforeach()
