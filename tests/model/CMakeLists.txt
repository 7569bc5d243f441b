tally_test(model_test
  job.cpp job_blocks.cpp job_pools.cpp job_regions.cpp job_sharing.cpp job_streams.cpp model_test.cpp soak_test.cpp
  witness.cpp)
target_link_libraries(model_test PRIVATE tally_abseil)
# The soak runs it for long.
target_compile_options(model_test PRIVATE $<$<CONFIG:Release>:-O2>)
