find_package(Python REQUIRED COMPONENTS Interpreter)

# The tests that pytest runs, in groups that can go side by side.
foreach(group
    python/under_torch python/real_jobs python/differential
    python/cmake python/package bench scripts)
  add_test(NAME pytest:${group}
    COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider tests/${group}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(pytest:${group} PROPERTIES
    ENVIRONMENT TALLY_BUILD=${PROJECT_BINARY_DIR} COST 100)
endforeach()

# The package compiles these for itself. The target is for clang-tidy and editors to find their flags.
file(GLOB adapter_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/adapters/torch/*.cpp)
add_library(torch_adapter OBJECT EXCLUDE_FROM_ALL ${adapter_sources} under_torch/probe.cpp
  cmake/libtorch/program.cpp)
target_include_directories(torch_adapter PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(torch_adapter SYSTEM PRIVATE ${Python_SITEARCH}/torch/include)
target_compile_definitions(torch_adapter PRIVATE
  TALLY_TORCH=211 TALLY_TORCH_HAS_CUDA TALLY_STAMP="" PYTORCH_C10_DRIVER_API_SUPPORTED)
target_link_libraries(torch_adapter PRIVATE tally::tallyalloc tally_cuda_headers)
