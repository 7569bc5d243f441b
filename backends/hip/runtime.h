// libamdhip64, opened at run time. HIP has no driver API beneath its runtime, so the thread's
// current device and last error belong to the program, and are left as it expects them.
// Lock: none, so that a fork cannot leave one held.
#pragma once

#include <string>
#include <type_traits>

#include "backends/gpu/library.h"
#include "backends/hip/abi.h"

namespace tally::hip {

/// The one that the process has loaded, as only that knows its streams; failing that the newest.
/// Null, with `why_not` filled in, if there is none.
void* open_library(std::string& why_not);
std::string version_text(int version);

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is the name being declared.
#define TALLY_HIP_FUNCTION(member, function)                                                 \
  const gpu::Function<decltype(&(function))> member {                                        \
    #function, reinterpret_cast<decltype(&(function))>(gpu::find_symbol(library, #function)) \
  }
// NOLINTEND(bugprone-macro-parentheses)

struct Api {
  void* const library;
  TALLY_HIP_FUNCTION(version, hipRuntimeGetVersion);
  TALLY_HIP_FUNCTION(error_name, hipGetErrorName);
  TALLY_HIP_FUNCTION(peek_error, hipPeekAtLastError);
  TALLY_HIP_FUNCTION(take_error, hipGetLastError);
  TALLY_HIP_FUNCTION(device_count, hipGetDeviceCount);
  TALLY_HIP_FUNCTION(device_name, hipDeviceGetName);
  TALLY_HIP_FUNCTION(device_memory, hipDeviceTotalMem);
  TALLY_HIP_FUNCTION(get_device, hipGetDevice);
  TALLY_HIP_FUNCTION(set_device, hipSetDevice);
  TALLY_HIP_FUNCTION(synchronize_device, hipDeviceSynchronize);
  TALLY_HIP_FUNCTION(can_access_peer, hipDeviceCanAccessPeer);
  TALLY_HIP_FUNCTION(enable_peer, hipDeviceEnablePeerAccess);
  TALLY_HIP_FUNCTION(memory_info, hipMemGetInfo);
  TALLY_HIP_FUNCTION(allocate, hipMalloc);
  TALLY_HIP_FUNCTION(free, hipFree);
  TALLY_HIP_FUNCTION(allocate_host, hipHostMalloc);
  TALLY_HIP_FUNCTION(free_host, hipHostFree);
  TALLY_HIP_FUNCTION(granularity, hipMemGetAllocationGranularity);
  TALLY_HIP_FUNCTION(reserve, hipMemAddressReserve);
  TALLY_HIP_FUNCTION(unreserve, hipMemAddressFree);
  TALLY_HIP_FUNCTION(create, hipMemCreate);
  TALLY_HIP_FUNCTION(release, hipMemRelease);
  TALLY_HIP_FUNCTION(map, hipMemMap);
  TALLY_HIP_FUNCTION(unmap, hipMemUnmap);
  TALLY_HIP_FUNCTION(set_access, hipMemSetAccess);
  TALLY_HIP_FUNCTION(export_segment, hipIpcGetMemHandle);
  TALLY_HIP_FUNCTION(open_segment, hipIpcOpenMemHandle);
  TALLY_HIP_FUNCTION(close_segment, hipIpcCloseMemHandle);
  TALLY_HIP_FUNCTION(export_page, hipMemExportToShareableHandle);
  TALLY_HIP_FUNCTION(import_page, hipMemImportFromShareableHandle);
  TALLY_HIP_FUNCTION(fill, hipMemsetD32Async);
  TALLY_HIP_FUNCTION(copy_to_host, hipMemcpyDtoHAsync);
  TALLY_HIP_FUNCTION(copy_to_device, hipMemcpyHtoDAsync);
  TALLY_HIP_FUNCTION(create_stream, hipStreamCreateWithFlags);
  TALLY_HIP_FUNCTION(destroy_stream, hipStreamDestroy);
  TALLY_HIP_FUNCTION(query_stream, hipStreamQuery);
  TALLY_HIP_FUNCTION(synchronize_stream, hipStreamSynchronize);
  TALLY_HIP_FUNCTION(stream_device, hipGetStreamDeviceId);
  TALLY_HIP_FUNCTION(is_capturing, hipStreamIsCapturing);
  TALLY_HIP_FUNCTION(exchange_capture_mode, hipThreadExchangeStreamCaptureMode);
  TALLY_HIP_FUNCTION(create_event, hipEventCreateWithFlags);
  TALLY_HIP_FUNCTION(destroy_event, hipEventDestroy);
  TALLY_HIP_FUNCTION(record_event, hipEventRecord);
  TALLY_HIP_FUNCTION(query_event, hipEventQuery);
  TALLY_HIP_FUNCTION(synchronize_event, hipEventSynchronize);
  TALLY_HIP_FUNCTION(write_value, hipStreamWriteValue64);
  // For the probe.
  TALLY_HIP_FUNCTION(add_callback, hipStreamAddCallback);
  TALLY_HIP_FUNCTION(begin_capture, hipStreamBeginCapture);
  TALLY_HIP_FUNCTION(end_capture, hipStreamEndCapture);
  TALLY_HIP_FUNCTION(instantiate_graph, hipGraphInstantiate);
  TALLY_HIP_FUNCTION(launch_graph, hipGraphLaunch);
  TALLY_HIP_FUNCTION(destroy_graph, hipGraphDestroy);
  TALLY_HIP_FUNCTION(destroy_runnable_graph, hipGraphExecDestroy);
  // Since HIP 7.1.
  const gpu::Function<StreamGetId> stream_id =
      gpu::find_function<std::remove_pointer_t<StreamGetId>>(library, "hipStreamGetId");
};

#undef TALLY_HIP_FUNCTION

/// Older releases do not know hipStreamLegacy, and would take it for a pointer.
inline hipStream_t native(Stream stream) {
  return gpu::kind_of(stream) == StreamKind::kDefault ? nullptr
                                                      : reinterpret_cast<hipStream_t>(stream);
}

inline hipMemGenericAllocationHandle_t native(PageHandle page) {
  return reinterpret_cast<hipMemGenericAllocationHandle_t>(page);
}

inline void* pointer_to(Address address) {
  return reinterpret_cast<void*>(address);
}

class Runtime : public gpu::Library<Runtime, Api, hipError_t> {
 public:
  Runtime();

  int version() const { return version_; }
  int device_count() const { return device_count_; }
  int current_device();
  /// Of a created stream.
  int device_of(Stream stream);
  bool has_stream_ids() const;

  /// Pinned memory that every device can reach, and that is coherent with the host.
  void* allocate_pinned(int device, Bytes size);
  void free_pinned(int device, void* base);

  /// Asks a stream or an event. Some releases refuse that beside another thread's global capture,
  /// whatever this thread's mode, and the work is then not known to have ended.
  template <typename Query, typename Handle>
  bool has_ended(int device, Query query, Handle handle) {
    const Relaxed scope(*this, device);
    try {
      return call_unless(hipErrorNotReady, query, handle);
    } catch (const Error& error) {
      if (error.code() != Errc::kCapturing) throw;
      return false;
    }
  }

  /// Makes a device current for its lifetime.
  class OnDevice {
   public:
    OnDevice(Runtime& runtime, int device);
    OnDevice(const OnDevice&) = delete;
    OnDevice& operator=(const OnDevice&) = delete;
    ~OnDevice();

   private:
    Runtime& runtime_;
    const int before_;
    const bool changed_;
  };

  /// The same, and relaxes the thread's capture mode. Otherwise a query or a hipMalloc would
  /// invalidate any global capture in the process.
  class Relaxed {
   public:
    Relaxed(Runtime& runtime, int device);
    Relaxed(const Relaxed&) = delete;
    Relaxed& operator=(const Relaxed&) = delete;
    ~Relaxed();

   private:
    Runtime& runtime_;
    OnDevice device_;
    hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
  };

 private:
  friend Library;
  [[noreturn]] static void fail_as_missing(const char* name);
  [[noreturn]] void fail(const char* name, hipError_t result);
  void answered(hipError_t result);

  int version_ = 0;
  int device_count_ = 0;
};

}  // namespace tally::hip
