// Start-up, devices, primary contexts and each thread's stack of contexts.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::detail {

Thread& this_thread() {
  // A plain number has no destructor, so it still works while the thread or the process exits.
  thread_local const std::uint64_t id = fresh_id();
  return state().threads[id];
}

Device& device_at(int ordinal) {
  require(ordinal >= 0 && ordinal < state().config.devices, "argument", "no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return state().devices[static_cast<std::size_t>(ordinal)];
}

Context current_context() {
  const std::vector<Context>& stack = this_thread().contexts;
  require(!stack.empty(), "context", "no context is current", CUDA_ERROR_INVALID_CONTEXT);
  const Context context = stack.back();
  require(device_at(context.device).context_id != 0 &&
              (context.green == nullptr || !state().greens.at(context.green).destroyed),
          "dead-handle", "the current context was destroyed", CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

int current_device() {
  return current_context().device;
}

CUcontext handle_of(const Context& context) {
  return context.green != nullptr ? context.green : device_at(context.device).context;
}

Context context_of(CUcontext handle) {
  for (int ordinal = 0; ordinal < state().config.devices; ++ordinal) {
    const Device& device = device_at(ordinal);
    if (device.retains > 0 && device.context == handle) return {ordinal};
  }
  const auto green = state().greens.find(handle);
  require(green != state().greens.end() && !green->second.destroyed, "dead-handle",
          "the context is not alive", CUDA_ERROR_INVALID_CONTEXT);
  return {green->second.legacy.device, handle};
}

int device_of(CUcontext context) {
  return context_of(context).device;
}

void retain_context(int ordinal) {
  Device& device = device_at(ordinal);
  if (device.context == nullptr) device.context = fresh_handle<CUcontext>();
  ++device.retains;
  revive_context(ordinal);
}

void revive_context(int ordinal) {
  Device& device = device_at(ordinal);
  if (device.context_id != 0) return;
  device.context_id = fresh_id();
  device.legacy = {fresh_id(), ordinal, StreamKind::kLegacy, {}, {}, {}};
}

namespace {

void destroy_context(int ordinal) {
  State& all = state();
  all.timeline.finish(device_at(ordinal).all_work);
  device_at(ordinal).context_id = 0;
  const auto owned = [ordinal](const auto& entry) { return entry.second.device == ordinal; };
  std::erase_if(all.streams, owned);
  all.abandoned.events += std::erase_if(all.events, owned);
  for (auto& [id, thread] : all.threads) thread.streams.erase(ordinal);
  for (Device& device : all.devices) device.peers.erase(ordinal);
  device_at(ordinal).peers.clear();
  for (auto next = all.memory.mappings.begin(); next != all.memory.mappings.end();) {
    const Mapping& mapping = (next++)->second;
    const Allocation& allocation = *mapping.allocation;
    if (allocation.kind == Kind::kVirtual || allocation.device != ordinal) continue;
    check_unused(mapping);
    all.memory.unmap(mapping.address);
    ++all.abandoned.segments;
  }
}

Context to_make_current(CUcontext handle) {
  const Context context = context_of(handle);
  for (const auto& [id, thread] : state().threads) {
    require(context.green == nullptr || &thread == &this_thread() ||
                std::ranges::count(thread.contexts, context) == 0,
            "context", "the green context is current on another thread",
            CUDA_ERROR_INVALID_CONTEXT);
  }
  return context;
}

const char* error_name(CUresult error) {
#define NAMED(code) {code, #code}
  static constexpr std::pair<CUresult, const char*> kNames[] = {
      NAMED(CUDA_SUCCESS),
      NAMED(CUDA_ERROR_INVALID_VALUE),
      NAMED(CUDA_ERROR_OUT_OF_MEMORY),
      NAMED(CUDA_ERROR_NOT_INITIALIZED),
      NAMED(CUDA_ERROR_DEINITIALIZED),
      NAMED(CUDA_ERROR_NO_DEVICE),
      NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_ECC_UNCORRECTABLE),
      NAMED(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
      NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_ILLEGAL_STATE),
      NAMED(CUDA_ERROR_NOT_FOUND),
      NAMED(CUDA_ERROR_NOT_READY),
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAMED(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
      NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED),
      NAMED(CUDA_ERROR_ASSERT),
      NAMED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
      NAMED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
      NAMED(CUDA_ERROR_LAUNCH_FAILED),
      NAMED(CUDA_ERROR_NOT_PERMITTED),
      NAMED(CUDA_ERROR_NOT_SUPPORTED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_MERGE),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNJOINED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
      NAMED(CUDA_ERROR_CAPTURED_EVENT),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD),
      NAMED(CUDA_ERROR_UNKNOWN),
  };
#undef NAMED
  for (const auto& [code, name] : kNames) {
    if (code == error) return name;
  }
  return nullptr;
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuInit(unsigned int flags) {
  return enter(__func__, Needs::kNothing, [&] {
    require(flags == 0, "argument", "flags must be 0");
    refuse_if(state().devices.empty(), CUDA_ERROR_NO_DEVICE);
    state().initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return enter(__func__, Needs::kNothing, [&] { deref(version) = state().config.driver_version; });
}

CUresult cuGetErrorName(CUresult error, const char** str) {
  return enter(__func__, Needs::kNothing, [&] {
    deref(str) = error_name(error);
    refuse_if(*str == nullptr, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuGetErrorString(CUresult error, const char** str) {
  return enter(__func__, Needs::kNothing, [&] {
    deref(str) = error_name(error);
    refuse_if(*str == nullptr, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuDeviceGetCount(int* count) {
  return enter(__func__, Needs::kInit, [&] { deref(count) = state().config.devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(ordinal);
    deref(device) = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(dev);
    require(len > 0, "argument", "there is no room for the name");
    std::snprintf(&deref(name), static_cast<std::size_t>(len), "Stand-in GPU %d", dev);
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(dev);
    deref(uuid) = stand_in::uuid_of(dev);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(dev);
    deref(bytes) = state().config.memory;
  });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(dev);
    if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
      deref(pi) = state().config.compute_major;
      return;
    }
    if (attrib == CU_DEVICE_ATTRIBUTE_INTEGRATED) {
      deref(pi) = int{state().config.integrated};
      return;
    }
    // HOST_NUMA_ID and HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, which old drivers do not
    // know.
    if (const int number = attrib; number == 134 || number == 141) {
      refuse_if(state().config.driver_version < (number == 134 ? 12020 : 12090),
                CUDA_ERROR_INVALID_VALUE);
      deref(pi) = number == 134 ? -1 : int{state().config.host_pages};
      return;
    }
    const bool rdma = attrib == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    require(rdma || attrib == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                attrib == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            "argument", "the stand-in does not know this attribute");
    deref(pi) = state().config.virtual_memory && (!rdma || state().config.rdma) ? 1 : 0;
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice dev, CUdevice peer) {
  return enter(__func__, Needs::kInit, [&] {
    const bool distinct = &device_at(dev) != &device_at(peer);
    deref(can) = distinct && state().config.peers ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* ctx, CUdevice dev) {
  return enter(__func__, Needs::kGpu, [&] {
    CUcontext& result = deref(ctx);
    retain_context(dev);
    result = device_at(dev).context;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] {
    Device& device = device_at(dev);
    require(device.retains > (device.retained_by_runtime ? 1 : 0), "context", "it is not retained",
            CUDA_ERROR_INVALID_CONTEXT);
    if (device.retains == 1) forbid_if_device_captures(dev);
    if (--device.retains == 0) destroy_context(dev);
  });
}

// Those who have retained the context keep their references and its handle.
CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  return enter(__func__, Needs::kInit, [&] { destroy_context(dev); });
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  return enter(__func__, Needs::kInit, [&] {
    deref(ctxId) = device_at(device_of(ctx)).context_id;
    refuse_if(*ctxId == 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int* flags, int* active) {
  return enter(__func__, Needs::kInit, [&] {
    deref(active) = device_at(dev).context_id != 0 ? 1 : 0;
    deref(flags) = 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* ctx) {
  return enter(__func__, Needs::kInit, [&] {
    const std::vector<Context>& stack = this_thread().contexts;
    deref(ctx) = stack.empty() ? nullptr : handle_of(stack.back());
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return enter(__func__, Needs::kInit, [&] {
    const Context context = ctx == nullptr ? Context{} : to_make_current(ctx);
    std::vector<Context>& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (ctx != nullptr) stack.push_back(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return enter(__func__, Needs::kInit,
               [&] { this_thread().contexts.push_back(to_make_current(ctx)); });
}

CUresult cuCtxPopCurrent(CUcontext* ctx) {
  return enter(__func__, Needs::kInit, [&] {
    std::vector<Context>& stack = this_thread().contexts;
    require(!stack.empty(), "context", "no context is current", CUDA_ERROR_INVALID_CONTEXT);
    if (ctx != nullptr) *ctx = handle_of(stack.back());
    stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return enter(__func__, Needs::kInit, [&] {
    // A fair way to ask whether there is a context at all, so no violation.
    refuse_if(this_thread().contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
    deref(device) = current_device();
  });
}

CUresult cuCtxSynchronize() {
  return enter(__func__, Needs::kGpu, [&] {
    const int device = current_device();
    forbid_if_device_captures(device);
    forbid_by_capture_mode();
    wait_for(device_at(device).all_work);
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    const int device = current_device();
    const int peer = device_of(context);
    require(flags == 0 && peer != device, "argument", "needs another device, and flags of 0");
    refuse_if(!state().config.peers, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    refuse_if(!device_at(device).peers.insert(peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}
