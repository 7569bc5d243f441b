// The Allocator's part in memory that peers and other processes reach.
#include <bit>
#include "allocator/allocator.h"
#include "allocator/device/device_cache.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {

void Allocator::enable_peer(Device device, Device peer) {
  if (!device.is_gpu() || device.type != peer.type) {
    throw Error(Errc::kInvalidArgument,
                concat(to_string(device), " and ", to_string(peer),
                       " cannot be peers: that takes two GPUs of one type"));
  }
  {
    const MutexLock lock(mutex_);
    backend_for(device);
  }
  if (device == peer) return;
  DeviceCache& owner = cache(peer);
  owner.backend().enable_peer(device.index, peer.index);
  open_to(owner, device.index);
  attempt([this] { look_around(); });
}

void Allocator::open_to(DeviceCache& owner, int accessor) {
  owner.open_to(accessor);
  const Device device = owner.device();
  accessors_[slot(device.type)][static_cast<std::size_t>(device.index)] |= std::uint64_t{1}
                                                                           << accessor;
}

// Any library may enable peer access, which opens segments and does nothing for pages. So pages are
// open to every GPU that could be such a peer.
void Allocator::look_around() {
  if (host_version_ != nullptr) {
    const std::uint64_t version = host_version_();
    if (reviewed_host_version_.exchange(version) != version) review_modes();
  }
  any_cache([this](DeviceCache& it) {
    const Device device = it.device();
    if (!device.is_gpu() || it.forked()) return false;
    attempt([&] {
      std::uint64_t left = it.backend().peers_in_use(device.index) & ~accessors_of(device);
      for (; left != 0; left &= left - 1) open_to(it, std::countr_zero(left));
    });
    auto& counted = counted_peers_[slot(device.type)][static_cast<std::size_t>(device.index)];
    for (std::uint64_t left = accessors_of(device) & ~counted; left != 0; left &= left - 1) {
      const int peer = std::countr_zero(left);
      if (find({device.type, peer}) == nullptr) continue;
      it.count_streams_of(peer);
      counted |= std::uint64_t{1} << peer;
    }
    return false;
  });
}

Export Allocator::export_block(Address address) {
  const Placement found = require_live(address);
  return cache(found.device).exports().describe(found, address);
}

void Allocator::export_pages(const PageRun& run, const PageSink& sink) {
  DeviceCache* const owner = find(run.device);
  if (owner == nullptr) throw Error(Errc::kInvalidArgument, "that device has shared nothing");
  owner->exports().supply(run, sink);
}

Address Allocator::import_segment(Device device, const std::string& key, std::string_view handle) {
  return cache(device).imports().open_segment(key, handle);
}

Address Allocator::import_pages(Device device, const std::string& key, Bytes size,
                                const PageSupply& supply) {
  return cache(device).imports().open_pages(key, size, supply);
}

void Allocator::drop_import(Device device, const std::string& key) {
  cache(device).drop_import(key);
}

Placement Allocator::require_live(Address address) {
  if (const std::optional<Placement> found = locate(address)) return *found;
  throw Error(Errc::kInvalidPointer, concat("invalid device pointer: ", hex(address),
                                            " is in no live block of tallyalloc"));
}

Placement Allocator::segment_of(Address address) {
  const Placement found = require_live(address);
  if (!found.paged) return found;
  throw Error(Errc::kInvalidArgument, concat("the block at ", hex(address),
                                             " is made of pages, and has no base allocation; "
                                             "set mode=segments to have one behind each block"));
}

}  // namespace tally
