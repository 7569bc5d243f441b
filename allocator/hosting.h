// What an allocator needs from the program around it. All but the back ends may be left out.
#pragma once

#include <functional>
#include <memory>

#include "allocator/device/out_of_memory.h"
#include "allocator/device/request.h"
#include "allocator/mode.h"

namespace tally {

class Allocator;
class DeviceCache;

/// Where the setting `trace` sends the events. See traces/recorder.h.
class TraceSink : public Observer {
 public:
  /// Whether it has so much to write that a request should do that before it returns.
  std::atomic<bool> is_full = false;
  virtual void write() noexcept TALLY_EXCLUDES(device_lock) = 0;
  /// Writes out what it has, and from now on each event at once.
  virtual void finish() noexcept = 0;
  /// Called in a forked child. The file is the parent's.
  virtual void after_fork() noexcept = 0;
};

struct Hosting {
  /// Called at the first use of each device type, so that making an allocator touches no driver.
  std::function<std::shared_ptr<Backend>(DeviceType)> backend;
  /// The type of GPU whose back end pins memory.
  std::function<DeviceType()> gpu_type = [] { return DeviceType::kCuda; };
  /// Called whenever a device's mode is chosen.
  std::function<HostProgram()> program = [] { return HostProgram{}; };
  /// Called at each miss. Changes whenever what `program` says may have.
  std::uint64_t (*program_version)() = [] { return std::uint64_t{0}; };
  /// `pages` is the mode of the first device.
  std::unique_ptr<TraceSink> (*open_trace)(std::string_view pattern, bool pages) = nullptr;
  // Errors from these are tolerated.
  /// Called under the configuration's mutex, before the device's first request.
  void (*on_open)(Allocator&, const DeviceCache&, const Settings&) = nullptr;
  /// Called with no lock held, before the error is thrown.
  void (*on_failure)(Allocator&, const Request&, const Shortage&) = nullptr;
  /// Called before the allocator is destroyed.
  void (*on_close)(Allocator&) = nullptr;
  /// See CacheOwner::ask_neighbours.
  bool (*ask_neighbours)(const Allocator&, const std::string& uuid, Bytes wanted,
                         Nanos patience) = nullptr;
  /// Called when the setting `lines` comes on for this allocator, and when that ends.
  void (*on_lines)(bool on) = nullptr;
  /// A simulation has its own clock and has to be repeatable, so it gets no timer. It also reports
  /// overflow in its own way.
  bool simulated = false;
};

}  // namespace tally
