#include "allocator/out_of_memory.h"

#include <algorithm>

#include "accounting/text.h"

namespace tally {
namespace {

std::string describe(std::span<const Holder> holders) {
  constexpr std::size_t kMostNamed = 5;
  std::string text;
  for (const Holder& it : holders.first(std::min(holders.size(), kMostNamed))) {
    text += concat(text.empty() ? " The largest holders: " : ", ",
                   it.tag != nullptr ? quote(it.tag->path) : "untagged", " ",
                   format_bytes(it.requested), " in ", count_of(it.blocks, "block"));
  }
  return text.empty() ? text : text + ".";
}

// Training libraries look for PyTorch's opening words to decide on a smaller batch.
std::string describe(const Shortage& it) {
  const DeviceType type = it.device.type;
  return concat(
      type == DeviceType::kCuda  ? "CUDA"
      : type == DeviceType::kHip ? "HIP"
                                 : "CPU",
      " out of memory. Tried to allocate ",
      it.request >= kTiB * kMiB ? "more than 1EB memory" : format_bytes(it.request, kGiB), ". ",
      it.device.is_gpu() ? concat("GPU ", it.device.index) : to_string(it.device),
      " has a total capacity of ", format_bytes(it.device_total), " of which ",
      it.device_free ? format_bytes(*it.device_free) : "an unknown amount",
      " is free. tallyalloc holds ", format_bytes(it.live), " live, ", format_bytes(it.cached),
      " cached and ", format_bytes(it.pending), " pending, with ",
      it.limit == kUnlimited ? "no limit." : concat("a limit of ", format_bytes(it.limit), "."),
      it.capturing ? " The cache cannot be released while a graph is being captured." : "",
      describe(it.holders));
}

}  // namespace

OutOfMemory::OutOfMemory(const Shortage& shortage)
    : Error(Errc::kOutOfMemory, describe(shortage)), shortage_(shortage) {}

}  // namespace tally
