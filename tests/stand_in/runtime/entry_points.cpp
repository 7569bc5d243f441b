// Versions, and the driver's functions by name.
#include <dlfcn.h>

#include <string>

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

// The driver has one version of each function, which is the one for CUDA 12 and later.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** func, unsigned int version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  if (symbol == nullptr || func == nullptr) return report(cudaErrorInvalidValue);
  if (version < 12000 || flags == cudaEnablePerThreadDefaultStream) {
    return report(cudaErrorNotSupported);
  }
  return with_driver([&] {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *func = nullptr;
    for (const char* suffix : {"_v3", "_v2", ""}) {
      if (*func == nullptr) *func = dlsym(driver, (std::string{symbol} + suffix).c_str());
    }
    if (status != nullptr) {
      *status = *func != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    }
    return CUDA_SUCCESS;
  });
}
