#include "base/device.h"

#include "base/text.h"

namespace tally {

std::string_view to_string(DeviceType type) {
  if (type == DeviceType::kCuda) return "cuda";
  return type == DeviceType::kHip ? "hip" : "cpu";
}

std::string to_string(Device device) {
  return device == kPinnedHost ? "cpu:pinned" : concat(to_string(device.type), ":", device.index);
}

}  // namespace tally
