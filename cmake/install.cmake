# What `cmake --install` puts in place. The Python package has its own rules.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS tallyalloc EXPORT tallyalloc
  LIBRARY COMPONENT library
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY adapters/include/ TYPE INCLUDE COMPONENT library)
install(FILES LICENSE TYPE DOC COMPONENT library)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tallyalloc)
install(EXPORT tallyalloc NAMESPACE tally:: FILE tallyalloc-targets.cmake
  DESTINATION ${package} COMPONENT library)
write_basic_package_version_file(tallyalloc-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(cmake/tallyalloc-config.cmake tallyalloc-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tallyalloc-config.cmake
  ${PROJECT_BINARY_DIR}/tallyalloc-config-version.cmake cmake/tallyalloc-torch.cmake
  DESTINATION ${package} COMPONENT library)
tally_install_torch_sources(${package}/src COMPONENT library)

# Its paths are relative to itself, so the installation can be moved.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tallyalloc.pc tallyalloc.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tallyalloc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
  COMPONENT library)

if(TALLY_TOOLS)
  install(TARGETS tallyalloc_command COMPONENT command)
  install(FILES command/report/page/third_party/LICENSE TYPE DOC RENAME LICENSE.chart.js
    COMPONENT command)
endif()
