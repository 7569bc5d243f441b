// Green contexts, and the event for a whole context. Their shares of the device are only counted.
#include "tests/stand_in/state.h"

#if CUDA_VERSION >= 12080

using namespace stand_in::detail;

namespace {

constexpr unsigned int kMultiprocessors = 132;

// The stand-in gives a green context one handle, of both types.
CUcontext as_context(CUgreenCtx green) {
  return reinterpret_cast<CUcontext>(green);
}

CUdevResource share_of(unsigned int multiprocessors) {
  CUdevResource share{};
  share.type = CU_DEV_RESOURCE_TYPE_SM;
  share.sm.smCount = multiprocessors;
  return share;
}

}  // namespace

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* resource, CUdevResourceType) {
  return enter(__func__, Needs::kInit, [&] {
    device_at(device);
    deref(resource) = share_of(kMultiprocessors);
  });
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuDevSmResourceSplitByCount(CUdevResource* result, unsigned int* groups,
                                     const CUdevResource* input, CUdevResource* remaining,
                                     unsigned int, unsigned int least) {
  return enter(__func__, Needs::kInit, [&] {
    require(least <= deref(input).sm.smCount, "argument", "the device is too small");
    deref(groups) = 1;
    deref(result) = share_of(least);
    if (remaining != nullptr) *remaining = share_of(input->sm.smCount - least);
  });
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* phDesc, CUdevResource*, unsigned int) {
  return enter(__func__, Needs::kInit, [&] { deref(phDesc) = fresh_handle<CUdevResourceDesc>(); });
}

CUresult cuGreenCtxCreate(CUgreenCtx* phCtx, CUdevResourceDesc, CUdevice dev, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(flags == CU_GREEN_CTX_DEFAULT_STREAM, "argument", "it needs a default stream");
    deref(phCtx) = fresh_handle<CUgreenCtx>();
    retain_context(dev);
    state().greens[as_context(*phCtx)].legacy = {.id = fresh_id(),
                                                 .device = dev,
                                                 .kind = StreamKind::kNonBlocking,
                                                 .green = as_context(*phCtx)};
  });
}

// Its work goes on, and its events end with it.
CUresult cuGreenCtxDestroy(CUgreenCtx hCtx) {
  const auto gone = as_context(hCtx);
  int device = 0;
  const CUresult result = enter(__func__, Needs::kInit, [&] {
    device = device_of(gone);
    live(state().greens, gone).destroyed = true;
    std::erase_if(state().events, [&](const auto& entry) { return entry.second.green == gone; });
  });
  return result == CUDA_SUCCESS ? cuDevicePrimaryCtxRelease(device) : result;
}

CUresult cuCtxFromGreenCtx(CUcontext* pContext, CUgreenCtx hCtx) {
  return enter(__func__, Needs::kInit,
               [&] { deref(pContext) = handle_of(context_of(as_context(hCtx))); });
}

CUresult cuGreenCtxStreamCreate(CUstream* phStream, CUgreenCtx greenCtx, unsigned int flags,
                                int priority) {
  return enter(__func__, Needs::kGpu, [&] {
    require(flags == CU_STREAM_NON_BLOCKING, "argument", "the stream must be non-blocking");
    create_stream(deref(phStream), context_of(as_context(greenCtx)), flags, priority);
  });
}

CUresult cuStreamGetGreenCtx(CUstream hStream, CUgreenCtx* phCtx) {
  return enter(__func__, Needs::kGpu,
               [&] { deref(phCtx) = reinterpret_cast<CUgreenCtx>(find_stream(hStream).green); });
}

CUresult cuStreamGetDevice(CUstream hStream, CUdevice* device) {
  return enter(__func__, Needs::kGpu, [&] {
    const Stream& stream = find_stream(hStream);
    forbid_if_capturing(stream);
    deref(device) = stream.device;
  });
}

// A primary context's work includes that of its green contexts.
CUresult cuCtxRecordEvent(CUcontext hCtx, CUevent hEvent) {
  return enter(__func__, Needs::kGpu, [&] {
    const Context context = context_of(hCtx);
    refuse_if(context.green != nullptr, CUDA_ERROR_NOT_SUPPORTED);
    Event& event = live(state().events, hEvent);
    require(Context{event.device, event.green} == context, "event",
            "the event is of another context", CUDA_ERROR_INVALID_HANDLE);
    forbid_if_device_captures(context.device);
    event.status = Event::kRecorded;
    event.clock = device_at(context.device).all_work;
  });
}

#endif
