tally_test(allocator_test
  address_map_test.cpp allocator_test.cpp heap_test.cpp paging_policy_test.cpp segments_test.cpp overflow_test.cpp
  paged_pool_test.cpp pause_test.cpp pool_test.cpp reclaim_test.cpp release_test.cpp settings_test.cpp shapes_test.cpp sharing_test.cpp
  tenancy_test.cpp timely_release_test.cpp ../process/host_program_test.cpp)
target_link_libraries(allocator_test PRIVATE tally::host)

# An executable of its own, because it replaces operator new.
tally_test(warm_hit_test warm_hit_test.cpp)
