# What the command needs too: who else is in a process, sharing with others, and their boards.
tally_layer(host
  host/host_program.cpp host/torch_conf.cpp host/torch_state.cpp host/torch_streams.cpp
  host/transports.cpp ipc/handles.cpp ipc/page_channel.cpp watch/board.cpp watch/board_folder.cpp)
target_link_libraries(tally_host PUBLIC tally::traces)

tally_layer(process
  attribution.cpp exit_report.cpp nccl.cpp process_allocator.cpp torch_settings.cpp
  watch/failure_traces.cpp watch/publisher.cpp)
target_link_libraries(tally_process PUBLIC tally::host)
