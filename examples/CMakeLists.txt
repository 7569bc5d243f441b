# A project of its own, on an installed tallyalloc:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.22)
project(tallyalloc_examples C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

find_package(tallyalloc 0.1 REQUIRED)
link_libraries(tally::tallyalloc)

add_executable(plain_c plain_c.c)
add_executable(cpu_inference cpu_inference.cpp)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "Building without the CUDA examples, as no nvcc was found. Set CUDACXX to one.")
  return()
endif()
enable_language(CUDA)
add_executable(cub_radix_sort cub_radix_sort.cu)
add_executable(thrust_pipeline thrust_pipeline.cu)
add_executable(graph_capture graph_capture.cu)
