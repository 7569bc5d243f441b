# bridge.h and all that it includes. Both sides of the bridge must have been built from the same.
set(bridge_headers
  base/annotations.h base/bytes.h base/device.h base/device_locks.h base/error.h base/fixed_text.h
  base/fork_guard.h base/mutex.h base/nanos.h base/quick_lock.h base/text.h
  accounting/block_counts.h accounting/event_ring.h accounting/gauge.h accounting/ledger.h
  accounting/device_shares.h accounting/staircase.h
  accounting/memory_event.h accounting/statistics.h accounting/tag.h accounting/tally.h
  backends/backend.h backends/gate.h backends/types.h
  allocator/checkpoint.h allocator/device/out_of_memory.h allocator/device/request.h
  allocator/heap/pool_options.h allocator/heap/views.h allocator/reclaim/release.h
  allocator/memory/pause_request.h allocator/streams/lifetime.h
  adapters/bridge.h process/keeper.h process/scope.h)
set(stamp "")
foreach(header IN LISTS bridge_headers)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
  file(SHA256 ${PROJECT_SOURCE_DIR}/${header} digest)
  string(SHA256 stamp "${stamp}${digest}")
endforeach()
string(SUBSTRING ${stamp} 0 12 stamp)
set(TALLY_STAMP ${PROJECT_VERSION}+${stamp} CACHE INTERNAL "")
set(TALLY_BRIDGE_HEADERS ${bridge_headers} CACHE INTERNAL "")
set_source_files_properties(bridge.cpp PROPERTIES COMPILE_DEFINITIONS TALLY_STAMP="${TALLY_STAMP}")

add_library(tallyalloc SHARED
  bridge.cpp c_abi.cpp c_calls.cpp c_instances.cpp c_regions.cpp pluggable_hooks.cpp)
add_library(tally::tallyalloc ALIAS tallyalloc)
target_include_directories(tallyalloc PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(tallyalloc PRIVATE TALLY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tallyalloc PRIVATE tally::process)
set_target_properties(tallyalloc PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# nodelete: blocks, exit handlers and fork handlers all outlive a dlclose.
target_link_options(tallyalloc PRIVATE
  LINKER:-z,nodelete LINKER:-z,defs LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
