# It has its own copy of the stand-in driver, hidden, so one process can have both kinds of GPU.
add_library(stand_in_hip SHARED
  control.cpp devices.cpp memory.cpp streams.cpp $<TARGET_OBJECTS:stand_in_cuda>)
set_target_properties(stand_in_hip PROPERTIES
  OUTPUT_NAME amdhip64
  SOVERSION 7
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/hip
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(stand_in_hip PUBLIC ${repository})
target_link_libraries(stand_in_hip
  PUBLIC tally_hip_headers tally_cuda_headers Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
target_link_options(stand_in_hip PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
