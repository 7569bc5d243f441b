// Choosing a device, peer access, and what a device says about itself.
#include <cstdio>
#include <utility>

#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;
using namespace stand_in::runtime_support;

namespace {

// An H100 SXM, less the features that are not modelled.
cudaDeviceProp fixed_properties(int device) {
  cudaDeviceProp made{};
  std::snprintf(made.uuid.bytes, sizeof made.uuid.bytes, "stand-in %d", device);
  made.pciBusID = device + 1;
  made.major = 9;
  made.multiProcessorCount = 132;
  made.warpSize = 32;
  made.maxThreadsPerBlock = made.maxThreadsDim[0] = made.maxThreadsDim[1] = 1024;
  made.maxThreadsDim[2] = 64;
  made.maxGridSize[0] = 2147483647;
  made.maxGridSize[1] = made.maxGridSize[2] = 65535;
  made.maxThreadsPerMultiProcessor = 2048;
  made.maxBlocksPerMultiProcessor = 32;
  made.regsPerBlock = made.regsPerMultiprocessor = 65536;
  made.sharedMemPerBlock = 48 << 10;
  made.sharedMemPerBlockOptin = 227 << 10;
  made.sharedMemPerMultiprocessor = 228 << 10;
  made.reservedSharedMemPerBlock = 1 << 10;
  made.totalConstMem = 64 << 10;
  made.l2CacheSize = 50 << 20;
  made.memoryBusWidth = 5120;
  made.memPitch = 2147483647;
  made.textureAlignment = made.surfaceAlignment = 512;
  made.texturePitchAlignment = 32;
  made.asyncEngineCount = 3;
  made.unifiedAddressing = made.canMapHostMemory = made.hostRegisterSupported = 1;
  made.concurrentKernels = made.streamPrioritiesSupported = made.cooperativeLaunch = 1;
  made.ipcEventSupported = made.ECCEnabled = 1;
  return made;
}

std::optional<int> attribute_of(cudaDeviceAttr attribute, int device) {
  const cudaDeviceProp all = fixed_properties(device);
  const std::pair<cudaDeviceAttr, std::int64_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, all.major},
      {cudaDevAttrComputeCapabilityMinor, all.minor},
      {cudaDevAttrMultiProcessorCount, all.multiProcessorCount},
      {cudaDevAttrWarpSize, all.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, all.maxThreadsPerBlock},
      {cudaDevAttrMaxBlockDimX, all.maxThreadsDim[0]},
      {cudaDevAttrMaxBlockDimY, all.maxThreadsDim[1]},
      {cudaDevAttrMaxBlockDimZ, all.maxThreadsDim[2]},
      {cudaDevAttrMaxGridDimX, all.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, all.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, all.maxGridSize[2]},
      {cudaDevAttrMaxThreadsPerMultiProcessor, all.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, all.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, all.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, all.regsPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, all.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, all.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, all.sharedMemPerMultiprocessor},
      {cudaDevAttrReservedSharedMemoryPerBlock, all.reservedSharedMemPerBlock},
      {cudaDevAttrL2CacheSize, all.l2CacheSize},
      {cudaDevAttrGlobalMemoryBusWidth, all.memoryBusWidth},
      {cudaDevAttrPciBusId, all.pciBusID},
      {cudaDevAttrPciDeviceId, all.pciDeviceID},
      {cudaDevAttrPciDomainId, all.pciDomainID},
      {cudaDevAttrUnifiedAddressing, all.unifiedAddressing},
      {cudaDevAttrCooperativeLaunch, all.cooperativeLaunch},
      {cudaDevAttrMemoryPoolsSupported, all.memoryPoolsSupported},
      {cudaDevAttrComputeMode, cudaComputeModeDefault},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMemoryClockRate, 2619000},
  };
  for (const auto& [name, value] : known) {
    if (name == attribute) return static_cast<int>(value);
  }
  return std::nullopt;
}

CUresult check_device(int device) {
  CUdevice unused = 0;
  return cuDeviceGet(&unused, device);
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  if (count != nullptr) *count = 0;
  return with_driver([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return with_driver([&] { return valid_if(device != nullptr); },
                     [&] { return thread_device(*device); });
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  return with_driver([&] { return primary_context(device, context); },
                     [&] { return cuCtxSetCurrent(context); });
}

cudaError_t cudaDeviceSynchronize() {
  return with_context(cuCtxSynchronize);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return with_driver([&] { return cuDeviceCanAccessPeer(can, device, peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
  CUcontext context = nullptr;
  return with_context([&] { return primary_context(peer, context); },
                      [&] { return cuCtxEnablePeerAccess(context, flags); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (prop == nullptr) return report(cudaErrorInvalidValue);
  *prop = fixed_properties(device);
  return with_driver([&] { return cuDeviceGetName(prop->name, sizeof prop->name, device); },
                     [&] { return cuDeviceTotalMem(&prop->totalGlobalMem, device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (value == nullptr) return report(cudaErrorInvalidValue);
  const std::optional<int> found = attribute_of(attr, device);
  if (!found) return report(cudaErrorNotSupported);
  *value = *found;
  return with_driver([&] { return check_device(device); });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int len, int device) {
  if (id == nullptr || len <= 0) return report(cudaErrorInvalidValue);
  std::snprintf(id, static_cast<std::size_t>(len), "0000:%02X:00.0",
                static_cast<unsigned int>(fixed_properties(device).pciBusID));
  return with_driver([&] { return check_device(device); });
}
