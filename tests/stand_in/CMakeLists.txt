add_library(stand_in_cuda SHARED
  arena.cpp c_control.cpp capture.cpp contexts.cpp control.cpp copies.cpp entry_points.cpp
  exchange.cpp gate.cpp green_contexts.cpp ipc.cpp memory.cpp modules.cpp runtime_support.cpp
  segments.cpp shared_device.cpp streams.cpp timeline.cpp virtual_memory.cpp work.cpp)
set_target_properties(stand_in_cuda PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
cmake_path(SET repository NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
target_include_directories(stand_in_cuda PUBLIC ${repository})
target_compile_definitions(stand_in_cuda PRIVATE __CUDA_API_PUSH_VISIBILITY_DEFAULT)
target_link_libraries(stand_in_cuda
  PUBLIC tally_cuda_headers Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
# nodelete: the state, and the report at exit, have to outlive a dlclose.
target_link_options(stand_in_cuda PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(stand_in_plugin SHARED plugin.cpp)
set_target_properties(stand_in_plugin PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
target_link_libraries(stand_in_plugin PUBLIC stand_in_cuda)

# In a folder of its own, so that torch does not take it for the real one.
add_library(stand_in_nccl SHARED nccl.cpp)
set_target_properties(stand_in_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/nccl)
target_link_libraries(stand_in_nccl PRIVATE stand_in_cuda)

add_library(stand_in_ucx SHARED ucx.cpp)
set_target_properties(stand_in_ucx PROPERTIES OUTPUT_NAME uct_cuda SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/ucx)
target_link_libraries(stand_in_ucx PRIVATE stand_in_cuda)

if(EXISTS ${TALLY_CUDA_INCLUDE}/nvml.h)
  add_library(stand_in_nvml SHARED nvml.cpp)
  set_target_properties(stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/nvml)
  target_link_libraries(stand_in_nvml PRIVATE stand_in_cuda)
endif()

add_library(stand_in_clock SHARED clock.cpp)
set_target_properties(stand_in_clock PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)

add_executable(stand_in_test
  fixture.cpp memory_test.cpp ordering_test.cpp process_test.cpp sharing_test.cpp)
target_compile_options(stand_in_test PRIVATE -O0)
target_link_libraries(stand_in_test PRIVATE
  stand_in_plugin GTest::gtest_main GTest::gmock ${CMAKE_DL_LIBS})

if(TALLY_HAVE_HIP)
  add_subdirectory(hip)
endif()
add_subdirectory(runtime)
if(TARGET stand_in_cudart)
  target_sources(stand_in_test PRIVATE runtime/runtime_test.cpp)
  target_link_libraries(stand_in_test PRIVATE stand_in_cudart)
endif()
gtest_discover_tests(stand_in_test DISCOVERY_TIMEOUT 600)
add_dependencies(cpp_tests stand_in_test)
