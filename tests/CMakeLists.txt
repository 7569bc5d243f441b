find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

add_library(tally_test_support STATIC support/rig.cpp)
target_link_libraries(tally_test_support PUBLIC tally::replay GTest::gtest_main GTest::gmock)
target_compile_definitions(tally_test_support PUBLIC TALLY_TRACES="${PROJECT_SOURCE_DIR}/bench/traces")

# Builds the C++ test programs, and no benchmark or command.
add_custom_target(cpp_tests)

function(tally_test name)
  add_executable(${name} ${ARGN})
  add_dependencies(cpp_tests ${name})
  # A test's own code takes far longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE tally_test_support)
  gtest_discover_tests(${name} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 600)
endfunction()

if(TALLY_HAVE_CUDA)
  add_subdirectory(stand_in)
  # Linking the stand-in makes it the libcuda.so.1 that the back end opens, even beside a real one.
  target_sources(tally_test_support PRIVATE support/cuda_rig.cpp)
  target_link_libraries(tally_test_support PUBLIC stand_in_cuda)
  target_compile_definitions(tally_test_support PUBLIC TALLY_HAVE_CUDA)
endif()
if(TARGET stand_in_hip)
  target_sources(tally_test_support PRIVATE support/hip_rig.cpp)
  target_link_libraries(tally_test_support PUBLIC stand_in_hip)
  target_compile_definitions(tally_test_support PUBLIC TALLY_HAVE_HIP)
endif()

tally_test(accounting_test accounting/block_counts_test.cpp accounting/event_reader_test.cpp
  accounting/growth_test.cpp accounting/staircase_test.cpp
  accounting/ledger_test.cpp accounting/release_trigger_test.cpp base/attempt_test.cpp
  base/host_memory_test.cpp base/mutex_test.cpp base/timer_test.cpp)
add_subdirectory(backends)
add_subdirectory(allocator)
add_subdirectory(model)
add_subdirectory(hazards)
add_subdirectory(faults)
add_subdirectory(adapters)
add_subdirectory(command)
add_subdirectory(fuzz)
if(TALLY_PYTHON AND TARGET stand_in_cudart)
  add_subdirectory(python)
endif()
