if(TALLY_HAVE_CUDA)
  tally_test(faults_test every_failure_test.cpp)
endif()
