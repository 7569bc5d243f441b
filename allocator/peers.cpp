#include "allocator/peers.h"

#include <bit>

namespace tally {

void enable_peer(Allocator& allocator, Device device, Device peer) {
  if (!device.is_gpu() || device.type != peer.type) {
    throw Error(Errc::kInvalidArgument, to_string(device), " and ", to_string(peer),
                " cannot be peers: that takes two GPUs of one type");
  }
  allocator.configuration.check_device(device);
  if (device == peer) return;
  DeviceCache& owner = allocator.device(peer);
  owner.driver().backend.enable_peer(device.index, peer.index);
  owner.add_peer(device.index, false);
  attempt([&] { look_around(allocator); });
}

// Any library may enable peer access, which opens segments and does nothing for pages. So pages are
// open to every GPU that could be such a peer.
void look_around(Allocator& allocator) {
  allocator.configuration.review_program();
  for (const auto& it : allocator.devices.all()) {
    const Device device = it->device();
    if (!device.is_gpu() || it->driver().forked()) continue;
    std::uint64_t left = it->peers();
    attempt([&] { left |= it->driver().backend.peers_in_use(device.index); });
    for (; left != 0; left &= left - 1) {
      const int peer = std::countr_zero(left);
      attempt([&] { it->add_peer(peer, allocator.devices.find({device.type, peer}) != nullptr); });
    }
  }
}

Export export_block(Allocator& allocator, Address address) {
  const Placement found = allocator.require_live(address);
  return allocator.device(found.device).exports.describe(found, address);
}

}  // namespace tally
