// libcuda, opened at run time. No device gets a context unless somebody asked for that device.
// Lock: none, so that a fork cannot leave one held.
#pragma once

#include <cuda.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/library.h"

// What a CUgreenCtx points to, and the data of an edge. cuda.h has them only from 12.4 and 12.3 on.
struct CUgreenCtx_st;
struct CUgraphEdgeData_st;

namespace tally::cuda {

/// The library, or null with `why_not` filled in.
void* open_library(std::string& why_not);

// cuda.h renames many functions to their current version, as in cuMemAlloc_v2. The extra macro
// lets that happen before the name becomes a string.
#define TALLY_CUDA_SYMBOL(function) #function
// NOLINTBEGIN(bugprone-macro-parentheses): `member` is the name being declared.
#define TALLY_CUDA_FUNCTION(member, function)                              \
  const gpu::Function<decltype(&(function))> member {                      \
    #function, reinterpret_cast<decltype(&(function))>(                    \
                   gpu::find_symbol(library, TALLY_CUDA_SYMBOL(function))) \
  }
// NOLINTEND(bugprone-macro-parentheses)

struct Api {
  void* const library;
  TALLY_CUDA_FUNCTION(init, cuInit);
  TALLY_CUDA_FUNCTION(version, cuDriverGetVersion);
  TALLY_CUDA_FUNCTION(error_name, cuGetErrorName);
  TALLY_CUDA_FUNCTION(device_count, cuDeviceGetCount);
  TALLY_CUDA_FUNCTION(device, cuDeviceGet);
  TALLY_CUDA_FUNCTION(device_name, cuDeviceGetName);
  TALLY_CUDA_FUNCTION(device_memory, cuDeviceTotalMem);
  TALLY_CUDA_FUNCTION(attribute, cuDeviceGetAttribute);
  TALLY_CUDA_FUNCTION(can_access_peer, cuDeviceCanAccessPeer);
  TALLY_CUDA_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  TALLY_CUDA_FUNCTION(release_context, cuDevicePrimaryCtxRelease);
  TALLY_CUDA_FUNCTION(context_state, cuDevicePrimaryCtxGetState);
  TALLY_CUDA_FUNCTION(synchronize_context, cuCtxSynchronize);
  TALLY_CUDA_FUNCTION(current_context, cuCtxGetCurrent);
  TALLY_CUDA_FUNCTION(push_context, cuCtxPushCurrent);
  TALLY_CUDA_FUNCTION(pop_context, cuCtxPopCurrent);
  TALLY_CUDA_FUNCTION(context_device, cuCtxGetDevice);
  TALLY_CUDA_FUNCTION(context_id, cuCtxGetId);
  TALLY_CUDA_FUNCTION(enable_peer, cuCtxEnablePeerAccess);
  TALLY_CUDA_FUNCTION(memory_info, cuMemGetInfo);
  TALLY_CUDA_FUNCTION(allocate, cuMemAlloc);
  TALLY_CUDA_FUNCTION(free, cuMemFree);
  TALLY_CUDA_FUNCTION(allocate_host, cuMemHostAlloc);
  TALLY_CUDA_FUNCTION(free_host, cuMemFreeHost);
  TALLY_CUDA_FUNCTION(granularity, cuMemGetAllocationGranularity);
  TALLY_CUDA_FUNCTION(reserve, cuMemAddressReserve);
  TALLY_CUDA_FUNCTION(unreserve, cuMemAddressFree);
  TALLY_CUDA_FUNCTION(create, cuMemCreate);
  TALLY_CUDA_FUNCTION(release, cuMemRelease);
  TALLY_CUDA_FUNCTION(map, cuMemMap);
  TALLY_CUDA_FUNCTION(unmap, cuMemUnmap);
  TALLY_CUDA_FUNCTION(set_access, cuMemSetAccess);
  TALLY_CUDA_FUNCTION(export_segment, cuIpcGetMemHandle);
  TALLY_CUDA_FUNCTION(open_segment, cuIpcOpenMemHandle);
  TALLY_CUDA_FUNCTION(close_segment, cuIpcCloseMemHandle);
  TALLY_CUDA_FUNCTION(export_page, cuMemExportToShareableHandle);
  TALLY_CUDA_FUNCTION(import_page, cuMemImportFromShareableHandle);
  TALLY_CUDA_FUNCTION(fill, cuMemsetD32Async);
  TALLY_CUDA_FUNCTION(copy_to_host, cuMemcpyDtoHAsync);
  TALLY_CUDA_FUNCTION(copy, cuMemcpyAsync);
  TALLY_CUDA_FUNCTION(create_stream, cuStreamCreate);
  TALLY_CUDA_FUNCTION(destroy_stream, cuStreamDestroy);
  TALLY_CUDA_FUNCTION(query_stream, cuStreamQuery);
  TALLY_CUDA_FUNCTION(synchronize_stream, cuStreamSynchronize);
  TALLY_CUDA_FUNCTION(stream_id, cuStreamGetId);
  TALLY_CUDA_FUNCTION(stream_context, cuStreamGetCtx);
  TALLY_CUDA_FUNCTION(is_capturing, cuStreamIsCapturing);
  TALLY_CUDA_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  TALLY_CUDA_FUNCTION(create_event, cuEventCreate);
  TALLY_CUDA_FUNCTION(destroy_event, cuEventDestroy);
  TALLY_CUDA_FUNCTION(record_event, cuEventRecord);
  TALLY_CUDA_FUNCTION(query_event, cuEventQuery);
  TALLY_CUDA_FUNCTION(synchronize_event, cuEventSynchronize);
  TALLY_CUDA_FUNCTION(create_object, cuUserObjectCreate);
  TALLY_CUDA_FUNCTION(release_object, cuUserObjectRelease);
  TALLY_CUDA_FUNCTION(give_object, cuGraphRetainUserObject);
  // For the probe.
  TALLY_CUDA_FUNCTION(load_module, cuModuleLoadData);
  TALLY_CUDA_FUNCTION(module_function, cuModuleGetFunction);
  TALLY_CUDA_FUNCTION(launch, cuLaunchKernelEx);
  TALLY_CUDA_FUNCTION(begin_capture, cuStreamBeginCapture);
  TALLY_CUDA_FUNCTION(end_capture, cuStreamEndCapture);
  TALLY_CUDA_FUNCTION(instantiate_graph, cuGraphInstantiateWithFlags);
  TALLY_CUDA_FUNCTION(launch_graph, cuGraphLaunch);
  TALLY_CUDA_FUNCTION(destroy_graph, cuGraphDestroy);
  TALLY_CUDA_FUNCTION(destroy_runnable_graph, cuGraphExecDestroy);
  // Unlike the first version, this one tells the parts of a partitioned GPU apart.
  const gpu::Function<CUresult (*)(CUuuid*, CUdevice)> device_uuid =
      gpu::find_function<CUresult(CUuuid*, CUdevice)>(library, "cuDeviceGetUuid_v2");

  // Since CUDA 12.3. The data of an edge is eight bytes, which are 0 for a full dependency.
  using CaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                               const CUgraphNode**, const CUgraphEdgeData_st**, std::size_t*);
  using Dependencies = CUresult(CUgraphNode, CUgraphNode*, CUgraphEdgeData_st*, std::size_t*);
  const gpu::Function<CaptureInfo*> capture_info =
      gpu::find_function<CaptureInfo>(library, "cuStreamGetCaptureInfo_v3");
  const gpu::Function<Dependencies*> dependencies =
      gpu::find_function<Dependencies>(library, "cuGraphNodeGetDependencies_v2");
  // Since CUDA 12.4, 12.5 and 12.8.
  const gpu::Function<CUresult (*)(CUstream, CUgreenCtx_st**)> stream_green_context =
      gpu::find_function<CUresult(CUstream, CUgreenCtx_st**)>(library, "cuStreamGetGreenCtx");
  const gpu::Function<CUresult (*)(CUcontext, CUevent)> record_context =
      gpu::find_function<CUresult(CUcontext, CUevent)>(library, "cuCtxRecordEvent");
  const gpu::Function<CUresult (*)(CUstream, CUdevice*)> stream_device =
      gpu::find_function<CUresult(CUstream, CUdevice*)>(library, "cuStreamGetDevice");
};

#undef TALLY_CUDA_FUNCTION
#undef TALLY_CUDA_SYMBOL

inline CUstream native(Stream stream) {
  return reinterpret_cast<CUstream>(stream);
}

class Driver : public gpu::Library<Driver, Api, CUresult> {
 public:
  Driver();
  ~Driver();

  int device_count() const { return static_cast<int>(contexts_.size()); }
  CUdevice handle(int device);
  /// The device's primary context, which the first use creates.
  CUcontext context(int device) {
    const auto index = static_cast<std::size_t>(device);
    auto* const known = contexts_.at(index).load();
    return known != nullptr && !was_reset_[index].load(std::memory_order_relaxed)
               ? known
               : retain_context(device);
  }
  bool has_context(int device) const;
  /// Whether anything in the process has made the primary context.
  bool is_in_use(int device);
  /// See Backend::check_context().
  void check_context(int device);
  int device_of(CUcontext context);
  int ordinal_of(CUdevice device);

  /// Whether the stream belongs to a green context. The default stream belongs to the current one.
  bool is_green(CUstream stream);
  /// Whether a green context of `device` is current, which is then noted.
  bool in_green_context(int device);
  void note_green_context(int device) { green_.at(static_cast<std::size_t>(device)) = true; }
  bool has_green_contexts(int device) const noexcept {
    return green_[static_cast<std::size_t>(device)].load(std::memory_order_relaxed);
  }

  /// Makes a context current for its lifetime.
  class InContext {
   public:
    InContext(Driver& driver, CUcontext context) : InContext(driver, context, std::nullopt) {}
    /// The device's primary context. Notes a green context that it displaces.
    InContext(Driver& driver, int device) : InContext(driver, driver.context(device), device) {}
    InContext(const InContext&) = delete;
    InContext& operator=(const InContext&) = delete;
    // The two destructors restore the thread's state even after an error that has ended CUDA.
    ~InContext() {
      CUcontext popped = nullptr;
      if (pushed_) driver_.api_.pop_context.call(&popped);
    }

   private:
    InContext(Driver& driver, CUcontext context, std::optional<int> device) : driver_(driver) {
      CUcontext current = nullptr;
      driver.call(&Api::current_context, &current);
      if (current != context) push(context, current != nullptr ? device : std::nullopt);
    }
    [[gnu::noinline]] void push(CUcontext context, std::optional<int> may_be_green);

    Driver& driver_;
    bool pushed_ = false;
  };

  /// The same, and relaxes the thread's capture mode. Otherwise a query or a cuMemAlloc would
  /// invalidate any global capture in the process, even one that has nothing to do with it.
  class Relaxed {
   public:
    Relaxed(Driver& driver, int device);
    Relaxed(const Relaxed&) = delete;
    Relaxed& operator=(const Relaxed&) = delete;
    ~Relaxed();

   private:
    Driver& driver_;
    InContext context_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

 private:
  friend Library;
  [[gnu::noinline]] CUcontext retain_context(int device);
  [[noreturn, gnu::noinline]] static void fail_as_missing(const char* name);
  [[noreturn, gnu::noinline]] void fail(const char* name, CUresult result);
  static void answered(CUresult /*result*/) {}

  std::vector<std::atomic<CUcontext>> contexts_;
  std::vector<std::atomic<bool>> green_;
  // A reset destroys the primary context. The next one has the same handle, and another id.
  std::vector<std::atomic<unsigned long long>> context_ids_;
  std::vector<std::atomic<bool>> was_reset_;
};

}  // namespace tally::cuda
