tally_layer(accounting
  block_counts.cpp device_shares.cpp event_reader.cpp event_ring.cpp growth.cpp journal.cpp ledger.cpp release_trigger.cpp
  staircase.cpp statistics.cpp summary.cpp tracker.cpp)
target_link_libraries(tally_accounting PUBLIC tally::base)
