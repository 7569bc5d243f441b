tally_layer(allocator
  heap/graph_memory.cpp heap/heap.cpp heap/window.cpp
  streams/captures.cpp streams/fences.cpp streams/graph_order.cpp streams/idle_streams.cpp
  streams/pending_blocks.cpp streams/stream_events.cpp streams/stream_table.cpp
  memory/budget.cpp memory/host_copies.cpp memory/host_pages.cpp memory/idle_regions.cpp
  memory/pause_plan.cpp memory/paused_pages.cpp
  memory/move_budget.cpp memory/page_plan.cpp memory/page_table.cpp
  memory/pager.cpp memory/pager_returns.cpp memory/pools.cpp memory/segments.cpp
  reclaim/reclaimer.cpp reclaim/releases.cpp
  sharing/exports.cpp sharing/imports.cpp sharing/leases.cpp
  device/device_cache.cpp device/device_cache_blocks.cpp device/device_cache_releases.cpp
  device/device_cache_pauses.cpp device/device_cache_views.cpp
  device/layout.cpp device/miss_handler.cpp device/out_of_memory.cpp device/overflow.cpp
  device/pause_outcome.cpp device/pause_transaction.cpp
  allocator.cpp allocator_hits.cpp allocator_regions.cpp allocator_reports.cpp
  allocator_settings.cpp allocator_sharing.cpp checkpoint.cpp mode.cpp named_pools.cpp
  recorder.cpp settings.cpp timer.cpp trace_file.cpp trace_lines.cpp)
# The hit path is compiled alone, so that no slow path is inlined into it. Packing two counts into
# a vector would cost it more than that saves.
set_source_files_properties(allocator_hits.cpp PROPERTIES
  COMPILE_OPTIONS -fno-tree-slp-vectorize SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(tally_allocator PUBLIC tally::accounting tally::backends)
