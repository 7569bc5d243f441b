find_package(benchmark REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
set(torch ${Python_SITEARCH}/torch)

add_library(null_driver SHARED null_driver.cpp)
set_target_properties(null_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/null_driver)
target_include_directories(null_driver PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(null_driver SYSTEM PUBLIC ${cub_include} ${crt_include})
target_link_libraries(null_driver PUBLIC tally_cuda_headers)

add_executable(tallyalloc_bench
  attribution.cpp cub_hits.cpp host.cpp main.cpp scaling.cpp script.cpp torch_hits.cpp)
target_compile_definitions(tallyalloc_bench PRIVATE TALLY_STAMP="${TALLY_STAMP}")
target_include_directories(tallyalloc_bench SYSTEM PRIVATE ${torch}/include)
# The null driver comes first, so that torch finds its functions before those of the real runtime.
target_link_libraries(tallyalloc_bench PRIVATE
  null_driver tally::tallyalloc tally::bench benchmark::benchmark
  ${torch}/lib/libc10_cuda.so ${torch}/lib/libc10.so ${CMAKE_DL_LIBS})
