find_package(doctest REQUIRED)

option(ZEROCORE_EVERY_COMPOSITION "Test every composition of policies, not only a few fixed ones" ON)

add_library(test_support INTERFACE)
target_include_directories(test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support INTERFACE DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                           ZEROCORE_EVERY_COMPOSITION=$<BOOL:${ZEROCORE_EVERY_COMPOSITION}>)
target_link_libraries(test_support INTERFACE zerocore::runtime doctest::doctest)

# The tests spend their time in the library and the harness, so their own code is barely optimised, and then shares one
# precompiled header. Clang's -Og is -O1, at which UBSan's checks take minutes to compile.
set(quick_level -Og)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O0 -fsanitize")
  set(quick_level -O0)
endif()
add_library(test_prelude OBJECT support/main.cpp)
target_link_libraries(test_prelude PRIVATE zerocore::runtime doctest::doctest)
if(ZEROCORE_QUICK_BUILD)
  target_compile_options(test_prelude PRIVATE ${quick_level})
  target_precompile_headers(test_prelude PRIVATE support/prelude.hpp)
endif()
add_library(test_main STATIC $<TARGET_OBJECTS:test_prelude>)
target_link_libraries(test_main PUBLIC test_support)

function(zerocore_build_quickly)
  if(ZEROCORE_QUICK_BUILD)
    foreach(target IN LISTS ARGV)
      target_compile_options(${target} PRIVATE ${quick_level})
      target_precompile_headers(${target} REUSE_FROM test_prelude)
    endforeach()
  endif()
endfunction()

# A doctest program NAME_test and its CTest entry. Its sources compile as one unit, so that the headers are parsed
# once. Labels choose the builds that run it besides the main one: `memory` for ASan and UBSan, `threads` for TSan.
# LEVEL is for a suite that wants another optimisation than -Og in the main build.
function(zerocore_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LEVEL" "SOURCES;LIBRARIES;LABELS")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} test_main)
  set_target_properties(${name}_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(NOT DEFINED arg_LEVEL)
    zerocore_build_quickly(${name}_test)
  elseif(ZEROCORE_QUICK_BUILD AND NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize")
    target_compile_options(${name}_test PRIVATE -O${arg_LEVEL})
  endif()
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 1500)
  foreach(label IN LISTS arg_LABELS)
    add_dependencies(${label}_tests ${name}_test)
  endforeach()
endfunction()

# The cases of comm/processes_test.cpp, as PREFIX_processes_NAME. With recovery on, Open MPI lets the other processes live
# when one fails, so it is the library that has to end them.
function(zerocore_add_process_tests prefix program)
  foreach(name IN ITEMS train lose_a_killed_rank lose_a_stalled_rank)
    set(test ${prefix}_processes_${name})
    add_test(NAME ${test} COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:${program}> --test-case=processes_${name}*)
    set_tests_properties(${test} PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION "FAILURE!;test cases: +0 ")
    if(NOT name STREQUAL "train")
      set_tests_properties(${test} PROPERTIES ENVIRONMENT OMPI_MCA_orte_enable_recovery=1
                           PASS_REGULAR_EXPRESSION "outlived the victim.*outlived the victim")
    endif()
  endforeach()
endfunction()

add_custom_target(memory_tests)
add_custom_target(threads_tests)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
if(ZEROCORE_GPU) # which is built offline, with few dependencies
  list(FILTER folders INCLUDE REGEX "/(cuda|engine|support|torch)/CMakeLists.txt$")
endif()
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
