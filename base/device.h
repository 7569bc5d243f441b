// Device identity.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace tally {

enum class DeviceType : std::uint8_t { kCuda, kHip, kCpu };
inline constexpr int kDeviceTypes = 3;
/// Of one type.
inline constexpr int kMostDevices = 64;

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool is_gpu() const { return type != DeviceType::kCpu; }
  bool operator==(const Device&) const = default;
  std::strong_ordering operator<=>(const Device&) const = default;
};

/// Host memory is two devices of type `cpu`: ordinary, and pinned for a GPU's copy engines.
inline constexpr Device kHost{DeviceType::kCpu, 0};
inline constexpr Device kPinnedHost{DeviceType::kCpu, 1};

std::string_view to_string(DeviceType type);

/// "cuda:1", "cpu:0", "cpu:pinned".
std::string to_string(Device device);

}  // namespace tally
