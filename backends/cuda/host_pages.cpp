#include "backends/cuda/host_pages.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <span>

#include "backends/cuda/cuda_backend.h"
#include "backends/gpu/trial_range.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally::cuda {
namespace {

// The cuda.h of 12.0 has no names for these.
constexpr int kHostNumaLocation = 3;
constexpr int kHostNumaIdAttribute = 134;
constexpr int kHostPagesAttribute = 141;
constexpr int kFirstDriverWithHostPages = 12020;
constexpr int kMostNumaNodes = 64;

constexpr std::uint32_t kPattern = 0x7A11C0DE;
constexpr Bytes kWritten = 4 * kKiB;

/// Nothing if the driver is too old to know the attribute.
std::optional<int> attribute_of(Driver& driver, int device, int number) {
  int value = 0;
  const bool known =
      driver.call_unless(CUDA_ERROR_INVALID_VALUE, &Api::attribute, &value,
                         static_cast<CUdevice_attribute>(number), driver.handle(device));
  return known ? std::optional(value) : std::nullopt;
}

bool kernels_reach(const DevicePass& pass, Backend& backend, int device, Bytes size) {
  const std::unique_ptr<Probe> probe = make_cuda_probe();
  probe->prepare(device);
  gpu::TrialRange range(backend, device, size);
  const Address page = range.map(0, range.create(size, &Backend::create_host_page));
  const Address seen = backend.allocate_pinned(device, kWritten);
  const absl::Cleanup finish = [&] {
    attempt([&] { backend.synchronize(pass, device); });
    const auto give_back = [&] { backend.free_pinned(pass, device, seen); };
    if (!attempt(give_back)) attempt(give_back);
  };
  const std::span words(reinterpret_cast<std::uint32_t*>(seen), kWritten / sizeof kPattern);
  std::ranges::fill(words, 0);
  probe->queue(device, Stream::kDefault, {.to = page, .size = kWritten, .seed = kPattern});
  probe->queue(device, Stream::kDefault, {.to = seen, .from = page, .size = kWritten});
  backend.synchronize(pass, device);
  return std::ranges::all_of(words, [](std::uint32_t word) { return word == kPattern; });
}

CUmemAllocationProp host_page_properties(Driver& driver, int device) {
  CUmemAllocationProp result{};
  result.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  result.location.type = static_cast<CUmemLocationType>(kHostNumaLocation);
  result.location.id = std::max(attribute_of(driver, device, kHostNumaIdAttribute).value_or(0), 0);
  return result;
}

}  // namespace

// The numbers of the nodes can have gaps, and the process may be barred from some. The driver
// knows.
PageHandle create_page_on_host(Driver& driver, int device, Bytes size) {
  CUmemAllocationProp wanted = host_page_properties(driver, device);
  CUmemGenericAllocationHandle handle = 0;
  const auto create = [&] { driver.call(&Api::create, &handle, size, &wanted, 0ULL); };
  try {
    create();
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
    const int nearest = wanted.location.id;
    for (int step = 1; step < kMostNumaNodes; ++step) {
      wanted.location.id = (nearest + step) % kMostNumaNodes;
      if (attempt(create)) return PageHandle{handle};
    }
    throw;
  }
  return PageHandle{handle};
}

std::string find_host_page_fault(const DevicePass& pass, Backend& backend, Driver& driver,
                                 int device, Bytes size) {
  try {
    int version = 0;
    driver.call(&Api::version, &version);
    if (version < kFirstDriverWithHostPages) return "host pages need a driver for CUDA 12.2";
    if (attribute_of(driver, device, kHostPagesAttribute) == 0) {
      return "the device does not support host pages";
    }
    const CUmemAllocationProp wanted = host_page_properties(driver, device);
    std::size_t least = 0;
    driver.call(&Api::granularity, &least, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (least > std::max(size, 2 * kMiB)) return "host pages are larger than the device's";
    return kernels_reach(pass, backend, device, std::max(size, least))
               ? ""
               : "a kernel could not read back what it had written to a host page";
  } catch (const Error& error) {
    return concat("the trial of a host page failed: ", error.what());
  }
}

}  // namespace tally::cuda
