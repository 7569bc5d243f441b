find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

tally_layer(bench
  readers/csv_row.cpp readers/csv_trace.cpp readers/line_reader.cpp
  replay/metered_backend.cpp replay/replay.cpp replay/verifier.cpp)
target_link_libraries(tally_bench PUBLIC tally::allocator PRIVATE ZLIB::ZLIB)

add_executable(tallyalloc_command cli/info.cpp cli/main.cpp cli/progress_bar.cpp cli/report.cpp)
set_target_properties(tallyalloc_command PROPERTIES OUTPUT_NAME tallyalloc)
target_compile_definitions(tallyalloc_command PRIVATE TALLY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tallyalloc_command PRIVATE tally::bench CLI11::CLI11 nlohmann_json::nlohmann_json)

if(TALLY_TESTS)
  find_package(benchmark REQUIRED)
  add_executable(tallyalloc_microbench micro/hits.cpp)
  target_link_libraries(tallyalloc_microbench PRIVATE tally::bench benchmark::benchmark)
endif()
