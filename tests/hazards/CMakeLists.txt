if(TALLY_HAVE_CUDA)
  tally_test(hazards_test
    capture_test.cpp destroyed_stream_test.cpp driver_failure_test.cpp exhaustion_test.cpp
    gate_test.cpp graph_order_test.cpp green_context_test.cpp kept_for_graphs_test.cpp nccl_test.cpp
    ordering_test.cpp refused_pages_test.cpp relocation_test.cpp sharing_test.cpp threads_test.cpp
    timer_test.cpp transports_test.cpp)
  target_link_libraries(hazards_test PRIVATE tally::tallyalloc ${CMAKE_DL_LIBS})
  add_dependencies(hazards_test stand_in_nccl stand_in_ucx)
  target_compile_definitions(hazards_test PRIVATE TALLY_STAND_IN_NCCL="$<TARGET_FILE:stand_in_nccl>"
    TALLY_STAND_IN_UCX="$<TARGET_FILE:stand_in_ucx>")
endif()
