tally_layer(backends backend.cpp cpu/cpu_backend.cpp gpu/library.cpp gpu/trial_range.cpp
  sim/sim_backend.cpp)
target_link_libraries(tally_backends PUBLIC tally::accounting PRIVATE tally_abseil ${CMAKE_DL_LIBS})
if(TALLY_HAVE_CUDA)
  target_sources(tally_backends PRIVATE
    cuda/cuda_backend.cpp cuda/cuda_executor.cpp cuda/cuda_sharing.cpp cuda/driver.cpp)
  target_link_libraries(tally_backends PRIVATE tally_cuda_headers)
else()
  target_sources(tally_backends PRIVATE cuda/not_built.cpp)
endif()
if(TALLY_HAVE_HIP)
  target_sources(tally_backends PRIVATE
    hip/hip_backend.cpp hip/hip_executor.cpp hip/hip_sharing.cpp hip/page_trial.cpp hip/runtime.cpp)
  target_link_libraries(tally_backends PRIVATE tally_hip_headers)
else()
  target_sources(tally_backends PRIVATE hip/not_built.cpp)
endif()
