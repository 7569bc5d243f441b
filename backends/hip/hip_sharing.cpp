#include "backends/hip/hip_sharing.h"

#include "base/text.h"

namespace tally::hip {

std::string HipSharing::export_segment(int device, Address base) {
  const Runtime::Relaxed scope(runtime_, device);
  hipIpcMemHandle_t handle{};
  runtime_.call(&Api::export_segment, &handle, pointer_to(base));
  return {handle.reserved, sizeof handle.reserved};
}

Address HipSharing::open_segment(int device, std::string_view handle) {
  hipIpcMemHandle_t copy{};
  if (handle.size() != sizeof copy) {
    throw Error(Errc::kInvalidArgument, "a HIP IPC handle has ", sizeof copy, " bytes, not ",
                handle.size());
  }
  handle.copy(copy.reserved, sizeof copy);
  const Runtime::Relaxed scope(runtime_, device);
  void* base = nullptr;
  // The flag's value changed in the course of HIP 5.
  const hipError_t old_flag =
      runtime_.version() < release(6, 0) ? hipErrorInvalidValue : hipSuccess;
  if (!runtime_.call_unless(old_flag, &Api::open_segment, &base, copy, kLazyPeerAccess)) {
    runtime_.call(&Api::open_segment, &base, copy, 0U);
  }
  return reinterpret_cast<Address>(base);
}

void HipSharing::close_segment(const WaitPass& /*pass*/, int device, Address base) {
  const Runtime::Relaxed scope(runtime_, device);
  runtime_.call(&Api::close_segment, pointer_to(base));
}

Descriptor HipSharing::export_page(int device, PageHandle page) {
  const Runtime::Relaxed scope(runtime_, device);
  int number = -1;
  runtime_.call(&Api::export_page, &number, native(page), hipMemHandleTypePosixFileDescriptor,
                0ULL);
  return Descriptor(number);
}

PageHandle HipSharing::import_page(int device, const Descriptor& file) {
  const Runtime::Relaxed scope(runtime_, device);
  int number = file.number();
  void* const shared = runtime_.version() < kFirstToImportByValue
                           ? &number
                           : reinterpret_cast<void*>(std::intptr_t{number});
  hipMemGenericAllocationHandle_t page = nullptr;
  runtime_.call(&Api::import_page, &page, shared, hipMemHandleTypePosixFileDescriptor);
  return PageHandle{reinterpret_cast<std::uintptr_t>(page)};
}

}  // namespace tally::hip
