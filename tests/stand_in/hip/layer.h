// What the HIP stand-in keeps beside the driver's state, and the way into each of its functions.
// Invariant: the thread's HIP device is made the driver's current context only by a call that uses
// it. Lock: layer() needs the stand-in's lock, which the steps of a call take for themselves.
#pragma once

#include <map>
#include <set>

#include "tests/stand_in/hip/control.h"
#include "tests/stand_in/runtime_support.h"
#include "tests/stand_in/state.h"

namespace stand_in::hip {

struct ThreadState {
  int device = 0;
  hipError_t last_error = hipSuccess;
};

// Of an event's latest record, if that was not on the default stream.
struct Origin {
  hipStream_t handle = nullptr;
  std::uint64_t stream = 0;
  // HIP frees a destroyed stream only once its work has ended.
  bool freed = false;
};

struct Layer {
  stand_in_hip::Config config;
  std::map<const detail::Thread*, ThreadState> threads;
  std::map<hipEvent_t, Origin> origins;
  std::set<CUdeviceptr> incoherent;  // the bases of pinned memory
  std::map<CUmemGenericAllocationHandle, detail::Descriptor> page_descriptors;
  std::set<CUdeviceptr> broken_reservations;
  std::map<CUmemGenericAllocationHandle, CUdeviceptr> last_reservation;  // that a page was in
  std::multimap<CUdeviceptr, CUmemGenericAllocationHandle> kept_pages;   // by reservation
};

Layer& layer();
ThreadState& my_thread();
// These take the lock.
stand_in_hip::Config config();
hipError_t report(CUresult result);
CUresult bind_device();

// A step that looks at the state, and may refuse the call.
template <class Body>
auto locked(const char* function, Body body) {
  return [=] {
    const auto held = detail::lock(function);
    try {
      body();
      return CUDA_SUCCESS;
    } catch (const detail::Refusal& refusal) {
      return refusal.result;
    }
  };
}

// Counts the call, and runs the steps up to the first that fails. The APIs number their errors
// alike.
template <class... Steps>
hipError_t call(const char* function, const Steps&... steps) {
  CUresult result = detail::enter(function, detail::Needs::kNothing, [] {
    detail::refuse_if(detail::state().devices.empty(), CUDA_ERROR_NO_DEVICE);
    detail::state().initialised = true;
  });
  static_cast<void>(result == CUDA_SUCCESS && (((result = steps()) == CUDA_SUCCESS) && ...));
  return report(result);
}

// For a call that uses the thread's device.
template <class... Steps>
hipError_t call_on_device(const char* function, const Steps&... steps) {
  return call(function, bind_device, steps...);
}

inline CUstream driver(hipStream_t stream) {
  return reinterpret_cast<CUstream>(stream);
}

inline CUevent driver(hipEvent_t event) {
  return reinterpret_cast<CUevent>(event);
}

inline CUmemGenericAllocationHandle driver(hipMemGenericAllocationHandle_t page) {
  return reinterpret_cast<CUmemGenericAllocationHandle>(page);
}

inline CUdeviceptr driver(void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace stand_in::hip
