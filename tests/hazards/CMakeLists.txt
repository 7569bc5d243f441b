if(TALLY_HAVE_CUDA)
  tally_test(hazards_test
    capture_test.cpp driver_failure_test.cpp exhaustion_test.cpp ordering_test.cpp sharing_test.cpp
    threads_test.cpp)
  target_link_libraries(hazards_test PRIVATE tally::tallyalloc)
endif()
