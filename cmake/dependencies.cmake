if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)
endif()

# Abseil is used for its header-only parts alone, so that nothing built here needs it at run time.
find_path(TALLY_ABSEIL_INCLUDE absl/cleanup/cleanup.h REQUIRED)
add_library(tally_abseil INTERFACE)
target_include_directories(tally_abseil SYSTEM INTERFACE ${TALLY_ABSEIL_INCLUDE})

# The driver is opened at run time, so cuda.h is all that the CUDA back end needs.
set(TALLY_HAVE_CUDA OFF)
if(TALLY_CUDA)
  if(SKBUILD)
    # The build requirements, which are known to be complete, come before any toolkit.
    find_path(TALLY_CUDA_INCLUDE cuda.h PATH_SUFFIXES nvidia/cuda_runtime/include
      NO_CMAKE_SYSTEM_PATH NO_SYSTEM_ENVIRONMENT_PATH)
  endif()
  find_path(TALLY_CUDA_INCLUDE cuda.h
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES include)
  if(TALLY_CUDA_INCLUDE)
    file(STRINGS ${TALLY_CUDA_INCLUDE}/cuda.h cuda_version REGEX "^#define CUDA_VERSION ")
  endif()
  if(cuda_version MATCHES "([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12000)
    set(TALLY_HAVE_CUDA ON)
    add_library(tally_cuda_headers INTERFACE)
    target_include_directories(tally_cuda_headers SYSTEM INTERFACE ${TALLY_CUDA_INCLUDE})
  endif()
endif()
if(NOT TALLY_HAVE_CUDA)
  message(NOTICE "tallyalloc: building without the CUDA back end and its tests, because no cuda.h of "
                 "CUDA 12 or later was found or TALLY_CUDA is off."
                 " Set CUDA_HOME to a toolkit to include them.")
  unset(TALLY_CUDA_INCLUDE CACHE)
endif()

# Likewise for HIP. Its CMake package is of no use: it asks for a compiler, and Debian's is broken.
set(TALLY_HAVE_HIP OFF)
if(TALLY_HIP)
  find_path(TALLY_HIP_INCLUDE hip/hip_version.h
    HINTS ENV ROCM_PATH ENV ROCM_HOME ENV HIP_PATH PATHS /opt/rocm PATH_SUFFIXES include)
  if(EXISTS ${TALLY_HIP_INCLUDE}/hip/hip_runtime_api.h)
    file(STRINGS ${TALLY_HIP_INCLUDE}/hip/hip_version.h hip_version
         REGEX "^#define HIP_VERSION_M(AJ|IN)OR ")
  endif()
  if(hip_version MATCHES "MAJOR +([0-9]+).*MINOR +([0-9]+)")
    set(hip_version ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
  endif()
  if(hip_version VERSION_GREATER_EQUAL 5.2)
    set(TALLY_HAVE_HIP ON)
    add_library(tally_hip_headers INTERFACE)
    target_include_directories(tally_hip_headers SYSTEM INTERFACE ${TALLY_HIP_INCLUDE})
    target_compile_definitions(tally_hip_headers INTERFACE __HIP_PLATFORM_AMD__)
  endif()
endif()
if(NOT TALLY_HAVE_HIP)
  message(NOTICE "tallyalloc: building without the HIP back end and its tests, because no headers of "
                 "HIP 5.2 or later were found or TALLY_HIP is off."
                 " Set ROCM_PATH to a ROCm installation to include them.")
  unset(TALLY_HIP_INCLUDE CACHE)
endif()
