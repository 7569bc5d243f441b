#include "allocator/device/out_of_memory.h"

#include <algorithm>

#include "base/process_size.h"
#include "base/text.h"

namespace tally {
namespace {

/// A sentence that names the first few, after a blank. Empty if there are none.
std::string describe_holders(std::span<const Holder> holders) {
  constexpr std::size_t kMostNamed = 5;
  std::string text;
  for (const Holder& it : holders.first(std::min(holders.size(), kMostNamed))) {
    text += concat(text.empty() ? " The largest holders: " : ", ", describe_holder(it), " ",
                   format_bytes(it.requested), " in ", count_of(it.blocks, "block"));
  }
  return text.empty() ? text : text + ".";
}

// The driver also says "out of memory" when one of the host's limits is reached.
std::string describe_host_limits(const Shortage& it) {
  if (it.request > excess(std::min(it.limit, it.device_total), it.live)) return "";
  constexpr Bytes kRounding = 32 * kMiB;
  if (const Bytes most = address_limit();
      most != kUnlimited && excess(most, process_size().addresses) < it.request + kRounding) {
    return concat(" The process has used up its ", format_bytes(most),
                  " of address space (ulimit -v).");
  }
  const bool fits = it.device == kHost || it.request + kRounding <= it.device_free.value_or(0);
  if (fits && it.limit == kUnlimited && out_of_mappings()) {
    return concat(" The process has used up its ", mapping_limit(),
                  " memory mappings (vm.max_map_count).");
  }
  return "";
}

// Training libraries look for PyTorch's opening words to decide on a smaller batch.
std::string describe(const Shortage& it) {
  const DeviceType type = it.device.type;
  const auto& [capturing, refusal, on_overflow] = it.obstacles;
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
      it.shares.idle_pools + it.shares.outside() > 0 ? " " + it.shares.text() : "",
      it.paused > 0 ? concat(" Another ", format_bytes(it.paused), " is paused.") : "",
      it.overflowed > 0
          ? concat(" Another ", format_bytes(it.overflowed), " has overflowed to host memory.")
          : "",
      capturing ? " The cache cannot be released while a graph is being captured." : "",
      refusal.empty() ? "" : concat(" The driver refused pages: ", refusal, "."),
      describe_host_limits(it), describe_holders(it.holders), on_overflow.empty() ? "" : " ",
      on_overflow);
}

}  // namespace

std::string describe_holder(const Holder& it) {
  if (it.site == nullptr) return it.tag != nullptr ? quote(it.tag->path) : "untagged";
  return concat(it.tag != nullptr ? quote(it.tag->path) + " at " : "", printable(it.site->text));
}

void tell_of_overflow(Device device, Bytes reserved, Bytes size, std::span<const Holder> holders) {
  tell_user(
      concat(to_string(device), " is full, with ", format_bytes(reserved),
             " reserved, so a block of ", format_bytes(size),
             " has overflowed to host memory. Kernels that use such blocks are far slower, "
             "until the blocks are freed or brought back with bring_back(). A search that relies "
             "on running out of memory, such as a batch size finder or cudnn.benchmark, will now "
             "choose too much: run it inside `with tallyalloc.flags(overflow=\"off\"):`.",
             describe_holders(holders)));
}

OutOfMemory::OutOfMemory(const Shortage& shortage)
    : Error(Errc::kOutOfMemory, describe(shortage)), shortage_(shortage) {}

}  // namespace tally
