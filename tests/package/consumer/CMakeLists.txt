# A user's project. tests/package/run copies it out of the checkout, with the GPT example beside it.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)
enable_testing()

if(WAY STREQUAL "find_package")
  find_package(zerocore 1.0 REQUIRED COMPONENTS ${COMPONENTS})
elseif(WAY STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(zerocore GIT_REPOSITORY ${SOURCE} GIT_TAG ${COMMIT})
  FetchContent_MakeAvailable(zerocore)
else()
  add_subdirectory(${SOURCE} zerocore)
endif()

add_executable(core core.cpp)
target_link_libraries(core PRIVATE zerocore::zerocore)

if(COMPONENTS)
  set(CMAKE_CXX_STANDARD 20)
  add_subdirectory(common)
  add_subdirectory(gpt)

  add_executable(quickstart ${QUICKSTART})
  target_link_libraries(quickstart PRIVATE zerocore::core)

  # A framework installs a library of its own that links the compiled one.
  add_library(framework STATIC EXCLUDE_FROM_ALL core.cpp)
  target_link_libraries(framework PRIVATE zerocore::runtime)
  install(TARGETS framework EXPORT framework)
  install(EXPORT framework DESTINATION share/framework)
endif()
