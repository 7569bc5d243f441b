// Versions, and the driver's functions by name.
#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;

cudaError_t cudaRuntimeGetVersion(int* version) {
  if (version == nullptr) return report(cudaErrorInvalidValue);
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return report(cuDriverGetVersion(version));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** func, unsigned int version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  if (symbol == nullptr || func == nullptr) return report(cudaErrorInvalidValue);
  if (version < 12000 || flags == cudaEnablePerThreadDefaultStream) {
    return report(cudaErrorNotSupported);
  }
  return with_driver([&] {
    const CUresult result = cuGetProcAddress(symbol, func, CUDA_VERSION, 0, nullptr);
    if (status != nullptr) {
      *status = *func != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    }
    return result;
  });
}
