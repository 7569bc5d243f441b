add_library(tallyalloc SHARED c_abi.cpp process_allocator.cpp)
add_library(tally::tallyalloc ALIAS tallyalloc)
target_include_directories(tallyalloc PUBLIC include)
target_compile_definitions(tallyalloc PRIVATE TALLY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tallyalloc PRIVATE tally::allocator)
set_target_properties(tallyalloc PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# nodelete: blocks, exit handlers and fork handlers all outlive a dlclose.
target_link_options(tallyalloc PRIVATE
  LINKER:-z,nodelete LINKER:-z,defs LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
