# scripts/onnxruntime-env installs ONNX Runtime in the tests' Python environment.
cmake_path(SET onnx NORMALIZE ${TALLY_CUDA_INCLUDE}/../../../../../../onnxruntime)
if(NOT TARGET stand_in_cudart OR NOT EXISTS ${onnx}/lib/libonnxruntime.so)
  message(NOTICE "tallyalloc: building without the test of ONNX Runtime, which is not in ${onnx}.")
  return()
endif()

add_library(onnx_headers INTERFACE)
target_include_directories(onnx_headers SYSTEM INTERFACE ${onnx}/include/onnxruntime/core/session)

runtime_test(onnx_test ${TALLY_CUDA_INCLUDE} onnx_test.cpp)
target_link_directories(onnx_test PRIVATE ${onnx}/lib)  # for the libstdc++ that it needs
target_link_libraries(onnx_test PRIVATE stand_in_cudart onnx_headers onnxruntime)

# A test builds the example outside the tree. This is for clang-tidy and editors to find its flags.
add_library(onnx_example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/onnxruntime/embed.cpp)
target_link_libraries(onnx_example PRIVATE tally::tallyalloc onnx_headers)
