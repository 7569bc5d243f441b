tally_layer(accounting
  block_counts.cpp bytes.cpp census.cpp device.cpp event_log.cpp ledger.cpp
  release_trigger.cpp summary.cpp text.cpp tracker.cpp)
target_link_libraries(tally_accounting PUBLIC Threads::Threads)
