// The caching allocator, for any number of devices. It finds the device that a request or an
// address belongs to. For anything else, ask it for a device and talk to that, or to one of its
// parts. Thread-safe. Failures are thrown as Error.
#pragma once

#include "accounting/ledger.h"
#include "allocator/configuration.h"
#include "allocator/release_listeners.h"
#include "allocator/steps.h"
#include "base/timer.h"

namespace tally {

class Allocator {
 public:
  Allocator(Hosting hosting, Settings settings);
  Allocator(const std::shared_ptr<Backend>& only_backend, Settings settings, Hosting hosting = {});
  /// Waits for the streams and returns all idle memory. Blocks that are still live stay mapped.
  ~Allocator();

  Ledger ledger;
  Configuration configuration;
  ReleaseListeners listeners;
  Steps steps;
  Devices devices;

  /// Opens the device if need be.
  DeviceCache& device(Device device) {
    DeviceCache* const found = devices.find(device);
    return found != nullptr ? *found : open(device);
  }

  /// A size of 0 gives 0. Throws OutOfMemory if the request does not fit.
  Address allocate(const Request& request);
  /// Frees a block behind the work queued on `stream`: by default the one it was allocated on, and
  /// see kNoStream. 0 is ignored; anything else that is not a live block is Errc::kInvalidPointer.
  /// `hint` saves a search, and its index may be negative for "unknown". With `own_may_be_gone`, a
  /// `stream` that is the block's own counts as kNoStream.
  void deallocate(Address address, std::optional<Stream> stream = {},
                  std::optional<Device> hint = {}, bool own_may_be_gone = false) {
    const Device near = hint.value_or(Device{DeviceType::kCpu, -1});
    if (!deallocate_if_ours(address, stream.value_or(kOwnStream), near, own_may_be_gone))
      reject_foreign(address);
  }
  /// The same, but false for an address that is not in this allocator's memory at all.
  bool deallocate_if_ours(Address address, Stream stream, Device hint,
                          bool own_may_be_gone = false);
  /// Delays the reuse of the block that holds `address` until `stream`, which must live that long,
  /// has passed the block's free. Without `stream_device`, a special handle is taken on every
  /// device that it could mean. False for memory that is not a live block of this allocator.
  bool record_stream(Address address, Stream stream, std::optional<int> stream_device = {},
                     Lifetime lifetime = Lifetime::kUnknown) const;

  /// Finds the live block that holds `address`.
  std::optional<Placement> locate(Address address, std::optional<Device> hint = {}) const;
  /// The same, but throws if there is none.
  Placement require_live(Address address) const;
  /// The same for a caller who needs one allocation of the driver behind the block.
  Placement segment_of(Address address) const;

  /// Waits for the devices and returns all idle memory. During a capture, does so afterwards.
  void release(Selection selection = {}) const;
  /// What the timer's thread does each time. See Timer::Step.
  std::optional<Nanos> run_timer_step() const;
  /// Comes before an OutOfMemory is thrown to the program.
  void report_failure(const Request& request, const Shortage& shortage);
  /// The end of the job: completes the trace and logs the summary. Calls no driver.
  void finish() const;
  /// Throws std::logic_error if any structure is inconsistent. For tests, between calls.
  void validate() const;

 private:
  /// Where this thread's last search ended. Threads may share a slot, which costs only time.
  std::atomic<DeviceCache*>& last_found(DeviceType type) {
    const auto thread = reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer());
    return last_found_[(thread + static_cast<std::size_t>(type)) * 0x9E3779B97F4A7C15 >> 56];
  }
  /// Follows each allocation and free, once that has unlocked the device.
  void write_trace() const {
    TraceSink* const trace = configuration.trace.get();
    if (trace != nullptr && trace->is_full.load(std::memory_order_relaxed)) [[unlikely]] {
      trace->write();
    }
  }
  DeviceCache& open(Device device);
  Address check_and_allocate(const Request& request);
  bool search_and_deallocate(Address address, Stream stream, DeviceType hinted,
                             bool own_may_be_gone);
  [[noreturn]] static void reject_foreign(Address address);
  void log_summary() const;
  void after_fork();

  std::array<std::atomic<DeviceCache*>, 256> last_found_{};
  std::optional<Timer> timer_;
  // The last member, so that a child never runs it on a partly constructed allocator.
  ForkGuard::Entry in_child_{[this] { after_fork(); }};
};

}  // namespace tally
