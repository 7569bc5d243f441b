#include "tests/stand_in/runtime_support.h"

#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::runtime_support {

using namespace detail;

namespace {

CUcontext retain_once(int ordinal) {
  Device& device = device_at(ordinal);
  if (!std::exchange(device.retained_by_runtime, true)) retain_context(ordinal);
  revive_context(ordinal);
  return device.context;
}

}  // namespace

CUresult thread_device(int& device) {
  return enter(__func__, Needs::kInit,
               [&] { device = this_thread().contexts.empty() ? 0 : current_device(); });
}

CUresult primary_context(int device, CUcontext& context) {
  return enter(__func__, Needs::kInit, [&] {
    // The ordinal comes straight from the application's user, so it is no violation.
    refuse_if(device < 0 || device >= state().config.devices, CUDA_ERROR_INVALID_DEVICE);
    context = retain_once(device);
  });
}

CUresult bind_context() {
  return enter(__func__, Needs::kInit, [] {
    std::vector<Context>& stack = this_thread().contexts;
    if (stack.empty()) stack.emplace_back();
    retain_once(stack.back().device);
  });
}

CUresult wait_for_owner(const void* pointer) {
  return enter(__func__, Needs::kGpu, [&] {
    forbid_by_capture_mode();
    if (const Mapping* mapping =
            state().memory.mapping_at(reinterpret_cast<CUdeviceptr>(pointer))) {
      wait_for(device_at(mapping->allocation->device).all_work);
    }
  });
}

}  // namespace stand_in::runtime_support
