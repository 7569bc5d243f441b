add_executable(plain_c_test plain_c_test.c)
target_link_libraries(plain_c_test PRIVATE tally::tallyalloc)
set_target_properties(plain_c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME CAbi.ServesAPlainCProgram COMMAND plain_c_test)
add_dependencies(cpp_tests plain_c_test)

if(TALLY_HAVE_CUDA)
  tally_test(c_abi_test c_abi_test.cpp)
  target_link_libraries(c_abi_test PRIVATE tally::tallyalloc)
endif()

# Their tests build these as projects of their own. The target is for clang-tidy and editors.
add_library(outside_projects OBJECT EXCLUDE_FROM_ALL
  ../../examples/cpu_inference.cpp ../../examples/plain_c.c
  ../python/cmake/consumer/consumer.cpp ../python/cmake/consumer/from_c.c)
target_link_libraries(outside_projects PRIVATE tally::tallyalloc)

add_subdirectory(runtimes)
