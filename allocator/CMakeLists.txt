tally_layer(allocator
  driver/device_driver.cpp
  heap/graph_memory.cpp heap/heap.cpp heap/window.cpp
  streams/captures.cpp streams/fences.cpp streams/graph_order.cpp streams/pending_blocks.cpp
  streams/stream_events.cpp streams/stream_table.cpp streams/streams.cpp
  memory/host_copies.cpp memory/host_pages.cpp memory/idle_pages.cpp memory/idle_regions.cpp
  memory/memory.cpp memory/paging_policy.cpp memory/page_plan.cpp memory/page_table.cpp
  memory/pager.cpp memory/pause_plan.cpp memory/paused_pages.cpp memory/pools.cpp memory/segments.cpp
  reclaim/reclaimer.cpp
  sharing/exports.cpp sharing/imports.cpp sharing/leases.cpp
  device/device_cache.cpp device/device_views.cpp device/miss_handler.cpp device/out_of_memory.cpp
  device/pause_outcome.cpp device/pauses.cpp device/releases.cpp device/tenancy.cpp
  allocator.cpp allocator_hits.cpp checkpoint.cpp configuration.cpp mode.cpp named_pools.cpp
  pausing.cpp peers.cpp settings.cpp)
# The hit path is compiled alone, so that no slow path is inlined into it. Packing two counts into
# a vector would cost it more than that saves.
set_source_files_properties(allocator_hits.cpp PROPERTIES
  COMPILE_OPTIONS -fno-tree-slp-vectorize SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(tally_allocator PUBLIC tally::accounting tally::backends)
