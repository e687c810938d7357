# Programs that were written against a release, in a folder for each. They are never edited: when one fails, the library
# has broken its promise.
file(GLOB programs CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
foreach(program IN LISTS programs)
  string(REGEX REPLACE "/(.*).cpp" "_\\1" name compatible_${program})
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE zerocore::runtime)
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

add_test(NAME compatible_unedited COMMAND sha256sum --check --strict sha256sums
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
