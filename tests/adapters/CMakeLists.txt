add_executable(plain_c_test plain_c_test.c)
target_link_libraries(plain_c_test PRIVATE tally::tallyalloc)
set_target_properties(plain_c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME CAbi.ServesAPlainCProgram COMMAND plain_c_test)

if(TALLY_HAVE_CUDA)
  tally_test(c_abi_test c_abi_test.cpp)
  target_link_libraries(c_abi_test PRIVATE tally::tallyalloc)
endif()

if(NOT TARGET stand_in_cudart OR NOT EXISTS ${TALLY_CUDA_INCLUDE}/cccl/cub)
  message(NOTICE "tallyalloc: building without the tests of the C++ adapters, which take the "
                 "stand-in libcudart and CUDA 13's CCCL headers.")
  return()
endif()

add_executable(runtimes_test cub_test.cpp)
target_include_directories(runtimes_test SYSTEM PRIVATE ${TALLY_CUDA_INCLUDE}/cccl)
target_compile_options(runtimes_test PRIVATE -O0)
target_link_libraries(runtimes_test PRIVATE
  tally::tallyalloc stand_in_cudart GTest::gtest_main GTest::gmock)
gtest_discover_tests(runtimes_test)
