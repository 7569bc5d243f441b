tally_layer(allocator
  allocator.cpp allocator_reports.cpp allocator_settings.cpp allocator_sharing.cpp checkpoint.cpp
  device_cache.cpp device_cache_views.cpp exports.cpp heap.cpp hit.cpp imports.cpp
  journal.cpp layout.cpp miss_handler.cpp mode.cpp out_of_memory.cpp page_plan.cpp page_table.cpp
  pager.cpp pending_blocks.cpp pool_router.cpp recorder.cpp segments.cpp settings.cpp
  stream_clock.cpp torch_conf.cpp upkeep.cpp window.cpp)
# Packing two counts into a vector costs a hit more than it saves.
set_source_files_properties(hit.cpp PROPERTIES
  COMPILE_OPTIONS -fno-tree-slp-vectorize SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(tally_allocator PUBLIC tally::accounting tally::backends tally_abseil)
