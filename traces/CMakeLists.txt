tally_layer(traces format.cpp history.cpp recorder.cpp trace_file.cpp trace_lines.cpp)
target_link_libraries(tally_traces PUBLIC tally::allocator)

if(NOT TALLY_NEEDS_COMMAND)
  return()
endif()
find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
tally_layer(readers
  readers/chrome_trace.cpp readers/csv_table.cpp readers/csv_trace.cpp readers/input.cpp
  readers/minimalloc.cpp readers/pickle.cpp readers/rmm_log.cpp readers/snapshot.cpp
  readers/snapshot_file.cpp readers/trace.cpp readers/trace_builder.cpp)
target_link_libraries(tally_readers
  PUBLIC tally::traces PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json)
