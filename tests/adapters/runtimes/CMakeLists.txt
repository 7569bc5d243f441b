if(NOT TARGET stand_in_cudart OR NOT EXISTS ${TALLY_CUDA_INCLUDE}/cccl/cub)
  message(NOTICE "tallyalloc: building without the tests of the C++ adapters, which take the "
                 "stand-in libcudart and CUDA 13's CCCL headers.")
  return()
endif()

# A program on the public headers. Unoptimised, it builds sooner and inlines nothing.
function(runtime_test name cccl)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${cccl})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE tally::tallyalloc GTest::gtest_main GTest::gmock)
  gtest_discover_tests(${name} TEST_PREFIX ${name}: DISCOVERY_TIMEOUT 600)
  add_dependencies(cpp_tests ${name})
endfunction()

runtime_test(runtimes_test ${TALLY_CUDA_INCLUDE}/cccl
  cccl_test.cpp cub_test.cpp instance_test.cpp per_thread/allocate.cpp)
target_link_libraries(runtimes_test PRIVATE stand_in_cudart)
set_property(SOURCE per_thread/allocate.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

runtime_test(no_gpu_test ${TALLY_CUDA_INCLUDE}/cccl no_gpu/no_gpu_test.cpp)
target_compile_definitions(no_gpu_test PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
set_target_properties(no_gpu_test PROPERTIES CXX_STANDARD 17)

if(TARGET stand_in_hip)
  runtime_test(amd_test ${TALLY_CUDA_INCLUDE} amd/amd_test.cpp)
  target_link_libraries(amd_test PRIVATE stand_in_hip)
endif()

add_subdirectory(onnx)

# RMM's wheel lies beside NVIDIA's.
cmake_path(SET packages NORMALIZE ${TALLY_CUDA_INCLUDE}/../../..)
if(NOT EXISTS ${packages}/librmm/lib64/librmm.so)
  message(NOTICE "tallyalloc: building without the test of RMM, as ${packages} has no librmm.")
  return()
endif()
runtime_test(rmm_test ${packages}/librmm/include/rapids cccl_test.cpp)
target_include_directories(rmm_test SYSTEM PRIVATE
  ${packages}/librmm/include ${packages}/rapids_logger/include)
target_compile_definitions(rmm_test PRIVATE TALLY_HAVE_RMM)
target_link_libraries(rmm_test PRIVATE stand_in_cudart ${packages}/librmm/lib64/librmm.so)
target_link_libraries(rmm_test PRIVATE
  -Wl,--no-as-needed ${packages}/rapids_logger/lib64/librapids_logger.so)
# clang-tidy reads this folder as one unit, which can have only one CCCL.
set_target_properties(rmm_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
