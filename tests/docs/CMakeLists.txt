find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME docs_pages COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/pages_test.py)

# Compiles the C++ in some pages with the include paths of a library, and with the stand-in's headers for CUDA's.
function(zerocore_add_snippets_test name context library)
  add_library(${name} INTERFACE)
  target_link_libraries(${name} INTERFACE cuda_stand_in ${library} zerocore::checkpoint zerocore::mpi)
  set(includes "$<TARGET_PROPERTY:${name},INTERFACE_INCLUDE_DIRECTORIES>")
  add_test(NAME ${name} COMMAND_EXPAND_LISTS
           COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/compile_snippets.py ${context} ${ARGN} --
                   ${CMAKE_CXX_COMPILER} -DZEROCORE_DETAIL_COMPILED -DZEROCORE_DETAIL_COMPILED_CHECKPOINTS -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/examples "-I$<JOIN:${includes},;-I>")
endfunction()

file(GLOB_RECURSE pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
list(FILTER pages EXCLUDE REGEX "/(libtorch|python|trainer).md$")
zerocore_add_snippets_test(docs_snippets ${CMAKE_CURRENT_SOURCE_DIR}/context.hpp zerocore::trace ${pages})
if(ZEROCORE_TORCH)
  zerocore_add_snippets_test(torch_snippets ${PROJECT_SOURCE_DIR}/tests/torch/docs_context.hpp zerocore::torch
                             ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/libtorch.md)
endif()
