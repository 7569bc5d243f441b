#include "backends/cuda/cuda_sharing.h"

#include "base/text.h"

namespace tally::cuda {

std::string CudaSharing::export_segment(int device, Address base) {
  const Driver::Relaxed scope(driver_, device);
  CUipcMemHandle handle{};
  driver_.call(&Api::export_segment, &handle, base);
  return {handle.reserved, sizeof handle.reserved};
}

Address CudaSharing::open_segment(int device, std::string_view handle) {
  CUipcMemHandle native{};
  if (handle.size() != sizeof native.reserved) {
    throw Error(Errc::kInvalidArgument, "a CUDA IPC handle has ", sizeof native.reserved,
                " bytes, not ", handle.size());
  }
  handle.copy(native.reserved, sizeof native.reserved);
  const Driver::Relaxed scope(driver_, device);
  CUdeviceptr base = 0;
  driver_.call(&Api::open_segment, &base, native, unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS});
  return base;
}

void CudaSharing::close_segment(const WaitPass& /*pass*/, int device, Address base) {
  const Driver::Relaxed scope(driver_, device);
  driver_.call(&Api::close_segment, base);
}

Descriptor CudaSharing::export_page(int device, PageHandle page) {
  const Driver::Relaxed scope(driver_, device);
  int number = -1;
  driver_.call(&Api::export_page, &number, static_cast<CUmemGenericAllocationHandle>(page),
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
  return Descriptor(number);
}

PageHandle CudaSharing::import_page(int device, const Descriptor& file) {
  const Driver::Relaxed scope(driver_, device);
  CUmemGenericAllocationHandle handle = 0;
  driver_.call(&Api::import_page, &handle, reinterpret_cast<void*>(std::intptr_t{file.number()}),
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return PageHandle{handle};
}

}  // namespace tally::cuda
