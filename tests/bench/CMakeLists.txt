tally_test(bench_test reader_test.cpp replay_test.cpp targets_test.cpp)

add_test(NAME Command COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/command_test.py)
set(command_environment TALLY_BUILD=${PROJECT_BINARY_DIR})
if(TALLY_HAVE_CUDA)
  list(APPEND command_environment TALLY_STAND_IN=$<TARGET_FILE_DIR:stand_in_cuda>)
endif()
set_tests_properties(Command PROPERTIES ENVIRONMENT "${command_environment}")
