# Built as its first line says: with the include path alone, and unoptimised.
add_executable(quickstart quickstart.cpp)
target_include_directories(quickstart PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(quickstart PRIVATE -O0)
if(BUILD_TESTING)
  add_test(NAME quickstart COMMAND quickstart)
endif()

add_subdirectory(common)
add_subdirectory(integration)
add_subdirectory(gpt)
add_subdirectory(plan)
add_subdirectory(policies)
