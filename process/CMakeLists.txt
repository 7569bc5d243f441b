# What the command needs too: who else is in a process, sharing with others, and their boards.
tally_layer(host
  host/host_program.cpp host/torch_conf.cpp host/torch_state.cpp host/torch_streams.cpp
  host/transports.cpp ipc/handles.cpp ipc/page_channel.cpp watch/board.cpp watch/board_folder.cpp)
target_link_libraries(tally_host PUBLIC tally::traces)

tally_layer(process
  attribution.cpp exit_report.cpp native_lines.cpp nccl.cpp neighbours.cpp process_allocator.cpp
  torch_settings.cpp watch/failure_traces.cpp watch/publisher.cpp watch/report_folder.cpp)
target_link_libraries(tally_process PUBLIC tally::host)

# GCC comes with libbacktrace, in a folder whose other headers are not for every compiler.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libbacktrace.a
  OUTPUT_VARIABLE beside_compiler OUTPUT_STRIP_TRAILING_WHITESPACE)
cmake_path(GET beside_compiler PARENT_PATH beside_compiler)
find_library(TALLY_BACKTRACE libbacktrace.a HINTS ${beside_compiler})
find_file(TALLY_BACKTRACE_H backtrace.h HINTS ${beside_compiler}/include)
if(TALLY_BACKTRACE AND TALLY_BACKTRACE_H)
  target_compile_definitions(tally_process PRIVATE TALLY_BACKTRACE_H="${TALLY_BACKTRACE_H}")
  target_link_libraries(tally_process PRIVATE ${TALLY_BACKTRACE})
else()
  message(NOTICE "tallyalloc: building without libbacktrace, so lines=on will name only exported "
                 "C++ functions, with no file or line.")
endif()
