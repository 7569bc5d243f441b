# NVIDIA ships crt/ apart from the other runtime headers, so a set of headers may well lack it.
if(EXISTS ${TALLY_CUDA_INCLUDE}/cuda_runtime_api.h AND EXISTS ${TALLY_CUDA_INCLUDE}/crt/host_defines.h)
  file(STRINGS ${TALLY_CUDA_INCLUDE}/cuda_runtime_api.h runtime_13
       REGEX "^#define CUDART_VERSION +13[0-9][0-9][0-9]")
endif()
if(NOT runtime_13)
  message(NOTICE "tallyalloc: building without the stand-in libcudart, because ${TALLY_CUDA_INCLUDE} "
                 "lacks CUDA 13's cuda_runtime_api.h or its crt/ folder.")
  return()
endif()

add_library(stand_in_cudart SHARED
  devices.cpp entry_points.cpp errors.cpp graphs.cpp kernels.cpp memory.cpp streams.cpp
  unsupported.cpp)
set_target_properties(stand_in_cudart PROPERTIES
  OUTPUT_NAME cudart
  SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(stand_in_cudart PUBLIC stand_in_cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(stand_in_cudart PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
