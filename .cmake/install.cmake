# Installing copies files, so it needs no build, and the result is the same for every machine.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(destination ${CMAKE_INSTALL_DATADIR}/cmake/zerocore)
set(kernel_sources ${CMAKE_INSTALL_DATADIR}/zerocore/kernels)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/zerocore-config.cmake.in zerocore-config.cmake
                              INSTALL_DESTINATION ${destination} PATH_VARS CMAKE_INSTALL_INCLUDEDIR kernel_sources
                              NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(zerocore-config-version.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/zerocore TYPE INCLUDE)
install(DIRECTORY kernels/ DESTINATION ${kernel_sources})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/zerocore-targets.cmake ${CMAKE_CURRENT_LIST_DIR}/zerocore-libraries.cmake
              ${PROJECT_BINARY_DIR}/zerocore-config.cmake ${PROJECT_BINARY_DIR}/zerocore-config-version.cmake DESTINATION ${destination})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME zerocore-${PROJECT_VERSION})
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\.(git|build)/" "^${PROJECT_BINARY_DIR}/")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
