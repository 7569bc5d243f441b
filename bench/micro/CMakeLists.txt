find_package(benchmark REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
set(torch ${Python_SITEARCH}/torch)

add_library(null_driver SHARED null_driver.cpp)
set_target_properties(null_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/null_driver)
target_include_directories(null_driver PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(null_driver SYSTEM PUBLIC ${TALLY_CUB_INCLUDES})
target_link_libraries(null_driver PUBLIC tally_cuda_headers)
add_library(null_runtime SHARED null_runtime.cpp)
set_target_properties(null_runtime PROPERTIES
  OUTPUT_NAME cudart_null LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/null_driver)
target_link_libraries(null_runtime PUBLIC null_driver)

add_executable(tallyalloc_bench
  attribution.cpp cub_hits.cpp core/growth.cpp host.cpp main.cpp rmm_hits.cpp scaling.cpp script.cpp
  torch_hits.cpp)
# It uses the inner Allocator, whose name the public headers have too.
set_property(SOURCE core/growth.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(tallyalloc_bench PRIVATE TALLY_STAMP="${TALLY_STAMP}")
target_include_directories(tallyalloc_bench SYSTEM PRIVATE ${torch}/include)
# The null runtime comes first, so that torch finds its functions before those of the real runtime.
target_link_libraries(tallyalloc_bench PRIVATE
    null_runtime tally::tallyalloc tally::replay benchmark::benchmark
  ${torch}/lib/libc10_cuda.so ${torch}/lib/libc10.so ${CMAKE_DL_LIBS})

# scripts/python-env puts these headers beside the packages, as a later RMM is among those.
cmake_path(SET rmm NORMALIZE ${Python_SITEARCH}/../../../rmm-headers/librmm/include)
if(NOT EXISTS ${rmm})
  message(NOTICE "tallyalloc: building without the peer rmm_pool, as there is no ${rmm}.")
  return()
endif()
add_library(rmm_pool MODULE ../../command/peers/rmm/rmm_pool.cpp)
set_target_properties(rmm_pool PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/peers)
target_include_directories(rmm_pool SYSTEM PRIVATE
  ${rmm} ${rmm}/rapids ${rmm}/rapids/libcudacxx ${TALLY_CUDA_INCLUDE} ${TALLY_CUB_INCLUDES})
target_compile_definitions(rmm_pool PRIVATE FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL
  LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
target_link_options(rmm_pool PRIVATE LINKER:-z,undefs)
target_compile_definitions(tallyalloc_bench PRIVATE TALLY_RMM_POOL="$<TARGET_FILE:rmm_pool>")
add_dependencies(tallyalloc_bench rmm_pool)
