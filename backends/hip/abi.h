// HIP's headers, and what differs between its releases. One build has to run on HIP 5, 6 and 7,
// whichever's headers it had, so anything that changed is spelled out here. hipDeviceProp_t and
// hipDeviceAttribute_t change most, and are not used at all.
#pragma once

// Leaves out the C++ overloads, so that each function has one address.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // NOLINT(bugprone-reserved-identifier): HIP's name
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace tally::hip {

/// In the form that hipRuntimeGetVersion gives.
constexpr int release(int major, int minor) {
  return major * 10'000'000 + minor * 100'000;
}

/// The first with hipThreadExchangeStreamCaptureMode and the per-thread stream.
inline constexpr int kOldest = release(5, 2);
inline constexpr int kFirstWithPages = release(6, 0);
inline constexpr int kFirstWithStreamIds = release(7, 1);
/// Earlier ones import a page from a descriptor's address.
inline constexpr int kFirstToImportByValue = release(7, 1);

using StreamGetId = hipError_t (*)(hipStream_t, unsigned long long*);

/// hipIpcMemLazyEnablePeerAccess, the only flag that hipIpcOpenMemHandle accepts. It was 0 in 5.2.
inline constexpr unsigned kLazyPeerAccess = 1;

/// hipMemAllocationProp of HIP 6 and 7. The fields of 5.2 are in another order.
struct PageProperties {
  hipMemAllocationType type = hipMemAllocationTypePinned;
  hipMemAllocationHandleType handle_type = hipMemHandleTypeNone;
  hipMemLocation location{};
  void* windows_only = nullptr;
  std::uint32_t flags = 0;

  const hipMemAllocationProp* native() const {
    return reinterpret_cast<const hipMemAllocationProp*>(this);
  }
};

#if HIP_VERSION_MAJOR >= 6
static_assert(sizeof(PageProperties) == sizeof(hipMemAllocationProp));
static_assert(offsetof(PageProperties, type) == offsetof(hipMemAllocationProp, type));
static_assert(offsetof(PageProperties, handle_type) ==
              offsetof(hipMemAllocationProp, requestedHandleType));
static_assert(offsetof(PageProperties, location) == offsetof(hipMemAllocationProp, location));
static_assert(offsetof(PageProperties, flags) == offsetof(hipMemAllocationProp, allocFlags));
static_assert(kLazyPeerAccess == hipIpcMemLazyEnablePeerAccess);
#endif
#if HIP_VERSION >= 70100000
static_assert(std::is_same_v<StreamGetId, decltype(&hipStreamGetId)>);
#endif

// The rest has to be the same in every release.
static_assert(hipErrorInvalidValue == 1 && hipErrorOutOfMemory == 2 && hipErrorNotReady == 600 &&
              hipErrorNoDevice == 100 && hipErrorPeerAccessAlreadyEnabled == 704 &&
              hipErrorStreamCaptureUnsupported == 900 && hipErrorStreamCaptureImplicit == 906);
static_assert(hipStreamCaptureStatusNone == 0 && hipStreamCaptureModeRelaxed == 2);
static_assert(hipMemAllocationTypePinned == 1 && hipMemLocationTypeDevice == 1 &&
              hipMemHandleTypePosixFileDescriptor == 1 && hipMemAccessFlagsProtReadWrite == 3 &&
              hipMemAllocationGranularityMinimum == 0);
static_assert(sizeof(hipIpcMemHandle_t) == 64 && sizeof(hipMemAccessDesc) == 12 &&
              offsetof(hipMemAccessDesc, flags) == 8 && offsetof(hipMemLocation, id) == 4);

}  // namespace tally::hip
