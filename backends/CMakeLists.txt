tally_layer(backends backend.cpp gate.cpp cpu/cpu_backend.cpp gpu/library.cpp
  gpu/replaced_malloc.cpp gpu/trial_range.cpp
  sim/prices.cpp sim/sim_backend.cpp)
target_link_libraries(tally_backends PUBLIC tally::base PRIVATE ${CMAKE_DL_LIBS})
if(TALLY_HAVE_CUDA)
  target_sources(tally_backends PRIVATE
    cuda/cuda_backend.cpp cuda/cuda_executor.cpp cuda/cuda_probe.cpp cuda/cuda_sharing.cpp
    cuda/driver.cpp cuda/graphs.cpp cuda/host_pages.cpp cuda/nvml.cpp)
  # The probe's PTX, as a string literal.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda/probe_kernel.ptx)
  file(READ cuda/probe_kernel.ptx kernel)
  file(CONFIGURE OUTPUT generated/backends/cuda/probe_kernel.inc CONTENT "R\"ptx(@kernel@)ptx\"\n" @ONLY)
  target_include_directories(tally_backends PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
  target_link_libraries(tally_backends PRIVATE tally_cuda_headers)
else()
  target_sources(tally_backends PRIVATE cuda/not_built.cpp)
endif()
if(TALLY_HAVE_HIP)
  target_sources(tally_backends PRIVATE
    hip/hip_backend.cpp hip/hip_events.cpp hip/hip_executor.cpp hip/hip_probe.cpp
    hip/hip_sharing.cpp hip/page_trial.cpp hip/runtime.cpp)
  target_link_libraries(tally_backends PRIVATE tally_hip_headers)
else()
  target_sources(tally_backends PRIVATE hip/not_built.cpp)
endif()
