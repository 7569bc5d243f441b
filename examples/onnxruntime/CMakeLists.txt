# A project of its own, on an installed tallyalloc and ONNX Runtime:
#   cmake -S examples/onnxruntime -B build/onnx -DCMAKE_PREFIX_PATH="PREFIX;ONNX_RUNTIME" && cmake --build build/onnx
cmake_minimum_required(VERSION 3.22)
project(tallyalloc_onnxruntime_example CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(tallyalloc 0.1 REQUIRED)

# Its CMake package does not name the right folders in every distribution.
find_path(ONNX_INCLUDE onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNX_LIBRARY onnxruntime REQUIRED)
cmake_path(GET ONNX_LIBRARY PARENT_PATH onnx_libraries)

add_executable(embed embed.cpp)
target_include_directories(embed SYSTEM PRIVATE ${ONNX_INCLUDE})
target_link_directories(embed PRIVATE ${onnx_libraries})  # conda's needs the libstdc++ beside it
target_link_libraries(embed PRIVATE tally::tallyalloc ${ONNX_LIBRARY})
