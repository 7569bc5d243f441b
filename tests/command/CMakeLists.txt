tally_test(replay_test ../traces/reader_test.cpp replay_test.cpp targets_test.cpp)

add_test(NAME Command COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/command_test.py)
set(command_environment TALLY_BUILD=${PROJECT_BINARY_DIR})
if(TALLY_HAVE_CUDA)
  list(APPEND command_environment TALLY_STAND_IN=$<TARGET_FILE_DIR:stand_in_cuda>)
endif()
set_tests_properties(Command PROPERTIES ENVIRONMENT "${command_environment}")

# Libraries that the test_*.py files load, from fixtures/ in the build folder.
function(tally_fixture name)
  add_library(${name} SHARED fixtures/${name}.c ${ARGN})
  set_target_properties(${name} PROPERTIES
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fixtures)
endfunction()

tally_fixture(odd_plugins)
tally_fixture(runtime_plugin)
if(TARGET stand_in_cudart)
  target_link_libraries(runtime_plugin PRIVATE stand_in_cudart)
  tally_fixture(top_down_malloc)
  target_link_libraries(top_down_malloc PRIVATE ${CMAKE_DL_LIBS})
endif()
if(TALLY_HAVE_CUDA)
  tally_fixture(pool_driver $<TARGET_OBJECTS:stand_in_cuda>)
  set_target_properties(pool_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LINKER_LANGUAGE CXX
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fixtures/pool_driver)
  target_link_libraries(pool_driver PRIVATE tally_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(pool_driver PRIVATE LINKER:-z,nodelete)
endif()

if(TALLY_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_test(NAME pytest:command COMMAND Python::Interpreter -m pytest -q -rs -p no:cacheprovider
    tests/command tests/traces
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(pytest:command PROPERTIES ENVIRONMENT TALLY_BUILD=${PROJECT_BINARY_DIR} COST 50)
endif()
