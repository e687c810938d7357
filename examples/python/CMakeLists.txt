# The extension module. setup.py gives it the folders of Python and of PyTorch, whose own CMake package would replace the
# project's CUDA flags.
if(NOT TARGET zerocore::runtime)
  message(FATAL_ERROR "The Python package needs nlohmann-json 3.9 and xxHash's header: on Debian and Ubuntu, "
                      "install nlohmann-json3-dev and libxxhash-dev")
endif()

add_library(python_module MODULE binding/training.cpp binding/products.cpp binding/config.cpp binding/errors.cpp
            binding/module.cpp binding/optimizer.cpp)
set_target_properties(python_module PROPERTIES PREFIX "" OUTPUT_NAME _core SUFFIX "${ZEROCORE_PYTHON_SUFFIX}"
                      CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)
set_source_files_properties(binding/training.cpp binding/products.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only the products have kernels. The rest makes a few calls for each parameter.
set_source_files_properties(binding/products.cpp PROPERTIES COMPILE_OPTIONS -O2)
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "-O0")
  target_compile_options(python_module PRIVATE $<IF:$<BOOL:${ZEROCORE_QUICK_BUILD}>,-O0,-O1>)
endif()
# It includes headers of zerocore::runtime's own, whose inline functions must be the same on both sides.
get_target_property(built zerocore_runtime ZEROCORE_BUILT)
target_compile_definitions(python_module PRIVATE ${built})
target_include_directories(python_module SYSTEM PRIVATE ${ZEROCORE_PYTHON_INCLUDES})
# `import torch` has loaded its libraries by the time that this one is.
target_link_libraries(python_module PRIVATE zerocore::runtime ${ZEROCORE_PYTHON_LIBRARIES})
target_link_options(python_module PRIVATE -Wl,--as-needed,--exclude-libs,ALL)

install(TARGETS python_module DESTINATION .)
install(DIRECTORY ../convert DESTINATION . FILES_MATCHING PATTERN *.py PATTERN __main__.py EXCLUDE PATTERN __pycache__ EXCLUDE)
install(FILES ../plan/flags.txt DESTINATION . RENAME plan_flags.txt)
