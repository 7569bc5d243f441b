// The driver's functions by name. It has one version of each, which is that of CUDA 12 and later.
#include <dlfcn.h>

#include <string>

#include "tests/stand_in/control.h"

CUresult cuGetProcAddress(const char* symbol, void** pfn, int /*cudaVersion*/, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  if (symbol == nullptr || pfn == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *pfn = nullptr;
  for (const char* suffix : {"_v3", "_v2", ""}) {
    if (*pfn == nullptr) *pfn = dlsym(driver, (std::string{symbol} + suffix).c_str());
  }
  if (symbolStatus != nullptr) {
    *symbolStatus =
        *pfn != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}
