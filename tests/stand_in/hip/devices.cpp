// Versions, errors, devices and peers.
#include <utility>

#include "tests/stand_in/hip/layer.h"

using namespace stand_in::hip;

hipError_t hipRuntimeGetVersion(int* runtimeVersion) {
  const int version = config().version;
  *runtimeVersion = version / 100 * 10'000'000 + version % 100 * 100'000 + 12'345;
  return hipSuccess;
}

const char* hipGetErrorName(hipError_t hip_error) {
  switch (hip_error) {
    case hipErrorInvalidValue:
      return "hipErrorInvalidValue";
    case hipErrorOutOfMemory:
      return "hipErrorOutOfMemory";
    case hipErrorIllegalAddress:
      return "hipErrorIllegalAddress";
    case hipErrorNotSupported:
      return "hipErrorNotSupported";
    default:
      return "hipErrorUnknown";
  }
}

hipError_t hipPeekAtLastError() {
  const auto held = stand_in::detail::lock(__func__);
  return my_thread().last_error;
}

hipError_t hipGetLastError() {
  const auto held = stand_in::detail::lock(__func__);
  return std::exchange(my_thread().last_error, hipSuccess);
}

hipError_t hipGetDeviceCount(int* count) {
  *count = 0;
  return call(__func__, [&] { return cuDeviceGetCount(count); });
}

hipError_t hipDeviceGetName(char* name, int len, hipDevice_t device) {
  return call(__func__, [&] { return cuDeviceGetName(name, len, device); });
}

hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t device) {
  return call(__func__, [&] { return cuDeviceTotalMem(bytes, device); });
}

hipError_t hipGetDevice(int* deviceId) {
  return call(__func__, locked(__func__, [&] { *deviceId = my_thread().device; }));
}

hipError_t hipSetDevice(int deviceId) {
  return call(__func__, locked(__func__, [&] {
                stand_in::detail::device_at(deviceId);
                my_thread().device = deviceId;
              }));
}

hipError_t hipDeviceSynchronize() {
  return call_on_device(__func__, cuCtxSynchronize);
}

hipError_t hipDeviceCanAccessPeer(int* canAccessPeer, int deviceId, int peerDeviceId) {
  return call(__func__,
              [&] { return cuDeviceCanAccessPeer(canAccessPeer, deviceId, peerDeviceId); });
}

hipError_t hipDeviceEnablePeerAccess(int peerDeviceId, unsigned int flags) {
  CUcontext peer = nullptr;
  return call_on_device(
      __func__, [&] { return stand_in::runtime_support::primary_context(peerDeviceId, peer); },
      [&] { return cuCtxEnablePeerAccess(peer, flags); });
}
