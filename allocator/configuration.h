// An allocator's settings. It opens each device under them, and passes every change on.
// Thread-safe. Lock: its own, which comes before a device's. A hit never takes it.
#pragma once

#include <map>

#include "allocator/devices.h"
#include "allocator/hosting.h"
#include "base/attempt.h"

namespace tally {

class Configuration {
 public:
  Configuration(Hosting its_hosting, Settings settings, Devices& devices);
  ~Configuration() { note_lines(settings_.lines, false); }

  std::unique_ptr<TraceSink> trace;  ///< Set before the first device is open.
  const Hosting hosting;

  Settings settings() const {
    const MutexLock lock(mutex_);
    return settings_;
  }
  /// Changes all the settings in `text`, or none. Gives those that held before.
  Settings change(std::string_view text);
  bool logs() const { return logs_; }
  /// A limit for one device, as a share of its memory, beside the one in the settings.
  void set_fraction(Device device, double fraction);
  /// The lower of the two, as a share.
  double fraction(Device device);
  /// The caller announces every capture on devices of this type, so `timer=auto` is on for them.
  void allow_timer(DeviceType type);
  /// Lets a capture reuse a block that other streams of it have used. See GraphOrder.
  void set_reuse_in_graphs(bool on);
  /// PyTorch's setting: no idle segment of this size or more is cut up for a smaller request.
  void set_max_split_size(Bytes size);

  /// Chooses each open GPU's mode again, after a change in what is known of the program.
  void review_modes();
  /// The same, if Hosting::program_version says that there has been one.
  void review_program();
  /// Throws, with the reason, if a region could not have pages there.
  void allow_regions(DeviceCache& cache);
  /// Throws if there is no such device. Does not open it.
  void check_device(Device device) {
    const MutexLock lock(mutex_);
    backend_for(device);
  }
  /// Gives the device's cache, which it makes if no other thread just has.
  DeviceCache& open(Device device, Allocator& allocator, Ledger& ledger, CacheOwner owner);

 private:
  void note_lines(bool before, bool now) const {
    if (before != now && hosting.on_lines != nullptr) hosting.on_lines(now);
  }
  TimerUse timer_for(const DeviceDriver& driver) TALLY_REQUIRES(mutex_);
  Backend& backend_for(Device device) TALLY_REQUIRES(mutex_);
  ModeChoice pick_mode(Backend& backend, Device device, const Paging* known) TALLY_REQUIRES(mutex_);
  Bytes threshold_for(const DeviceDriver& driver) TALLY_REQUIRES(mutex_);
  void tune(DeviceCache& cache) TALLY_REQUIRES(mutex_);
  void apply() TALLY_REQUIRES(mutex_) {
    for (const auto& it : devices_.all()) tune(*it);
  }

  Devices& devices_;
  mutable Mutex mutex_;
  Settings settings_ TALLY_GUARDED_BY(mutex_);
  std::map<Device, double> fractions_ TALLY_GUARDED_BY(mutex_);
  struct OfType {
    std::shared_ptr<Backend> backend;
    Bytes smallest_gpu = 0;
    bool timer_allowed = false;
  };
  std::map<DeviceType, OfType> types_ TALLY_GUARDED_BY(mutex_);
  bool reuse_in_graphs_ TALLY_GUARDED_BY(mutex_) = false;
  Bytes max_split_size_ TALLY_GUARDED_BY(mutex_) = kUnlimited;
  std::optional<ToleratedErrorLog> error_log_ TALLY_GUARDED_BY(mutex_);
  std::atomic<bool> logs_ = false;
  std::atomic<std::uint64_t> reviewed_version_ = hosting.program_version();
  std::atomic<std::uint64_t> last_pool_ = 0;
};

}  // namespace tally
