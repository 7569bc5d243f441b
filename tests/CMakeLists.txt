find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

add_library(tally_test_support STATIC support/rig.cpp)
target_link_libraries(tally_test_support PUBLIC tally::bench GTest::gtest_main GTest::gmock)
target_compile_definitions(tally_test_support PUBLIC TALLY_TRACES="${PROJECT_SOURCE_DIR}/bench/traces")

function(tally_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tally_test_support)
  gtest_discover_tests(${name} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60)
endfunction()

tally_test(accounting_test accounting/ledger_test.cpp accounting/release_trigger_test.cpp)
tally_test(backends_test backends/conformance_test.cpp backends/cpu_test.cpp)
tally_test(allocator_test
  allocator/allocator_test.cpp allocator/heap_test.cpp allocator/pool_test.cpp
  allocator/release_test.cpp allocator/settings_test.cpp allocator/sharing_test.cpp)
tally_test(model_test model/model_test.cpp model/witness.cpp)

# An executable of its own, because it replaces operator new.
tally_test(warm_hit_test allocator/warm_hit_test.cpp)

add_executable(plain_c_test adapters/plain_c_test.c)
target_link_libraries(plain_c_test PRIVATE tally::tallyalloc)
set_target_properties(plain_c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME CAbi.ServesAPlainCProgram COMMAND plain_c_test)

if(TALLY_HAVE_CUDA)
  add_subdirectory(stand_in)
  # Linking the stand-in makes it the libcuda.so.1 that the back end opens, even beside a real one.
  target_sources(tally_test_support PRIVATE support/cuda_rig.cpp)
  target_link_libraries(tally_test_support PUBLIC stand_in_cuda)
  target_compile_definitions(tally_test_support PUBLIC TALLY_HAVE_CUDA)
  tally_test(hazards_test
    hazards/capture_test.cpp hazards/driver_failure_test.cpp hazards/ordering_test.cpp
    hazards/threads_test.cpp)
  tally_test(c_abi_test adapters/c_abi_test.cpp)
  target_link_libraries(c_abi_test PRIVATE tally::tallyalloc)
endif()

add_subdirectory(bench)
if(TALLY_PYTHON AND TARGET stand_in_cudart)
  add_subdirectory(python)
endif()
