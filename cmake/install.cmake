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
install(FILES cmake/tallyalloc-config.cmake ${PROJECT_BINARY_DIR}/tallyalloc-config-version.cmake
  DESTINATION ${package} COMPONENT library)

if(TALLY_TOOLS)
  install(TARGETS tallyalloc_command COMPONENT command)
  install(FILES bench/report/page/third_party/LICENSE TYPE DOC RENAME LICENSE.chart.js
    COMPONENT command)
endif()
