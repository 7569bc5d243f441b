find_package(benchmark REQUIRED)

add_executable(tallyalloc_microbench hits.cpp)
target_link_libraries(tallyalloc_microbench PRIVATE tally::bench benchmark::benchmark)

add_executable(tallyalloc_attribution_bench attribution.cpp)
target_compile_definitions(tallyalloc_attribution_bench PRIVATE TALLY_STAMP="${TALLY_STAMP}")
target_link_libraries(tallyalloc_attribution_bench PRIVATE
  tally::tallyalloc tally::accounting benchmark::benchmark)
