tally_layer(base attempt.cpp bytes.cpp device.cpp host_memory.cpp job.cpp text.cpp timer.cpp)
target_link_libraries(tally_base PUBLIC Threads::Threads tally_abseil)
