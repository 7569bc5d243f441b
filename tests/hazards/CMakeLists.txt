if(TALLY_HAVE_CUDA)
  tally_test(hazards_test capture_test.cpp driver_failure_test.cpp ordering_test.cpp threads_test.cpp)
endif()
