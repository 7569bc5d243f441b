#include "allocator/driver/device_driver.h"

#include "base/host_memory.h"

namespace tally {

void require_device(Backend& backend, Device device) {
  const int count = std::min(backend.device_count(), kMostDevices);
  if (device.index >= 0 && device.index < count) return;
  throw Error(Errc::kNoDevice, "there is no device ", to_string(device), ": ", count, " ",
              to_string(device.type), count == 1 ? " device is" : " devices are", " visible");
}

DeviceDriver::DeviceDriver(Backend& its_backend, Device its_device, Mutex& of_account)
    : mutex(of_account),
      backend(its_backend),
      device(its_device),
      index(device == kPinnedHost ? std::nullopt : std::optional(device.index)),
      info(index ? backend.describe(*index) : DeviceInfo{.memory = host_memory().total}) {}

Address DeviceDriver::allocate_segment(int via, Bytes size) const {
  return index ? backend.allocate_segment(via, size) : backend.allocate_pinned(via, size);
}

void DeviceDriver::free_segment(const WaitPass& pass, int via, Address base) const {
  index ? backend.free_segment(pass, via, base) : backend.free_pinned(pass, via, base);
}

Bytes DeviceDriver::free_memory() const {
  // The driver's figure leaves out the page cache, and it grants memory until the machine freezes.
  // So a little is left for the system, and for the job to report its failure with.
  if (info.integrated)
    return excess(backend.available_on_host(), std::max(kGiB / 2, capacity / 32));
  return index ? backend.free_memory(*index) : host_memory().free;
}

void DeviceDriver::refuse_if_forked() const {
  if (!forked_) return;
  throw Error(Errc::kForked, to_string(device),
              " cannot be used after a fork from the process that opened it; "
              "start the child with spawn, or fork before the first allocation");
}

// The threads that had calls in flight do not exist in the child.
void DeviceDriver::after_fork() {
  in_flight_ = 0;
  forked_ = device != kHost;
}

}  // namespace tally
