# Makes the target tally::torch: the PyTorch adapter in `root`, compiled against the project's own
# LibTorch, whose classes change in every release. `stamp` names the build of the library.
function(tally_add_torch_target root stamp)
  if(NOT TARGET torch OR NOT Torch_VERSION VERSION_GREATER_EQUAL 2.9)
    message(FATAL_ERROR "tally::torch needs LibTorch 2.9 or later. Call find_package(Torch) first.")
  endif()
  if(TARGET c10_hip)
    message(FATAL_ERROR "tally::torch supports LibTorch for CUDA or the CPU, and this one is for ROCm.")
  endif()

  set(sources ${root}/adapters/torch/cpu_allocator.cpp ${root}/adapters/torch/libtorch.cpp)
  if(TARGET c10_cuda)
    file(GLOB sources ${root}/adapters/torch/*.cpp)
  endif()
  add_library(tally_torch STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(tally::torch ALIAS tally_torch)
  # As one unit, because nearly all the time goes to torch's headers.
  set_target_properties(tally_torch PROPERTIES
    CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  math(EXPR release "100 * ${Torch_VERSION_MAJOR} + ${Torch_VERSION_MINOR}")
  target_compile_definitions(tally_torch PRIVATE
    NDEBUG PYTORCH_C10_DRIVER_API_SUPPORTED TALLY_STAMP="${stamp}" TALLY_TORCH=${release}
    $<$<TARGET_EXISTS:c10_cuda>:TALLY_TORCH_HAS_CUDA>)
  # The project's warnings, which may be errors, are for its own code.
  target_compile_options(tally_torch PRIVATE -w)
  target_include_directories(tally_torch PRIVATE ${root})
  target_link_libraries(tally_torch PUBLIC tally::tallyalloc torch PRIVATE ${CMAKE_DL_LIBS})
endfunction()
