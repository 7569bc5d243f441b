// The caching allocator, for any number of devices. Thread-safe. Failures are thrown as Error.
// Locks: `mutex_` guards the settings and the opening of devices, and comes before a device's
// locks. A request for a device that is already open does not take it.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "accounting/growth.h"
#include "accounting/ledger.h"
#include "allocator/device/out_of_memory.h"
#include "allocator/device/request.h"
#include "allocator/heap/views.h"
#include "allocator/memory/pause_request.h"
#include "allocator/mode.h"
#include "allocator/reclaim/release.h"
#include "allocator/settings.h"
#include "allocator/sharing/exchange.h"
#include "allocator/timer.h"
#include "backends/backend.h"
#include "base/attempt.h"
#include "base/mutex.h"

namespace tally {

class DeviceCache;
class Recorder;

class Allocator {
 public:
  /// Called at the first use of each device type, so that making an allocator touches no driver.
  using BackendSource = std::function<std::shared_ptr<Backend>(DeviceType)>;
  /// Called whenever a device's mode is chosen.
  using HostSource = std::function<HostProgram()>;

  /// Called when pinned memory is first used, to find the back end for it.
  using GpuGuesser = GpuGuess (*)();
  /// Called at each miss. Changes whenever what the HostSource says may have.
  using HostVersion = std::uint64_t (*)();

  Allocator(BackendSource backends, Settings settings, HostSource host = {},
            GpuGuesser guess_gpu = nullptr, HostVersion host_version = nullptr);
  Allocator(const std::shared_ptr<Backend>& only_backend, Settings settings);
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  /// Waits for the streams and returns all idle memory. Blocks that are still live stay mapped.
  ~Allocator();

  /// A size of 0 gives 0. Throws OutOfMemory if the request does not fit.
  Address allocate(const Request& request);

  /// Makes `size` contiguous idle bytes ready for `stream`. The adaptive policy
  /// keeps that much until the next full release. Throws as allocate() does.
  void reserve(Device device, Bytes size, Stream stream = Stream::kDefault);

  /// Frees a block behind the work queued on `stream`: by default the one it was allocated on, and
  /// see kNoStream. 0 is ignored; anything else that is not a live block is Errc::kInvalidPointer.
  /// `hint` saves a search, and its index may be negative for "unknown".
  void deallocate(Address address, std::optional<Stream> stream = {},
                  std::optional<Device> hint = {}) {
    if (!deallocate_if_ours(address, stream, hint)) reject_foreign(address);
  }

  /// The same, but false for an address that is not in this allocator's memory at all.
  bool deallocate_if_ours(Address address, std::optional<Stream> stream,
                          std::optional<Device> hint) {
    return deallocate_near(address, stream.value_or(kOwnStream),
                           hint.value_or(Device{DeviceType::kCpu, -1}));
  }

  /// Delays the reuse of the block that holds `address` until `stream`, which must live that long,
  /// has passed the block's free. Without `stream_device`, a special handle is taken on every
  /// device that it could mean. False for memory that is not a live block of this allocator.
  bool record_stream(Address address, Stream stream, std::optional<int> stream_device = {},
                     Lifetime lifetime = Lifetime::kUnknown);

  /// Waits for the device and returns all idle memory. During a capture, does so afterwards.
  void release(Selection selection = {});

  /// The caller announces every capture on devices of this type, so `timer=auto` is on for them.
  void allow_timer(DeviceType type);
  /// What the timer's thread does each time. See Timer::Step.
  std::optional<Nanos> run_timer_step();
  /// For a simulation, which has its own clock and has to be repeatable. It also reports overflow
  /// in its own way. Comes before all else.
  void act_as_simulation() { timer_.reset(); }

  // Regions and overflow. See docs/pausing.md. If a GPU is in use,
  // these leave the host's memory alone.
  /// Throws, with the reason, if a region could not have pages on `device`, which it opens. With no
  /// device, it checks those that are open.
  void check_regions(std::optional<Device> device = {});
  /// If one of these two throws, it has changed nothing on any device.
  Paused pause(const PauseTarget& target, const Keeping& keeping);
  /// Throws OutOfMemory if it does not fit.
  Bytes resume(const PauseTarget& target);
  Bytes bring_back();

  /// Lets `device` reach `peer`'s blocks, present and future.
  void enable_peer(Device device, Device peer);

  /// A pool starts with one reference. At none its idle memory goes back; live blocks stay valid.
  PoolId create_pool(Device device, std::shared_ptr<SegmentSource> source = nullptr,
                     PoolName name = {});
  void retain_pool(Device device, PoolId pool);
  void release_pool(Device device, PoolId pool);
  void set_pool_option(Device device, PoolId pool, PoolOption option, bool on);
  /// Waits until the idle memory of the pools of this name without references is back,
  /// unless there is a capture.
  void return_pools(Selection selection, PoolName name);

  /// Bracket a graph capture on `stream`: before it begins, and after it has ended. Captures are
  /// also noticed without this, but only once a call meets a capturing stream.
  /// What is in use meanwhile is kept for the graph during its `life` (see GraphMemory).
  void begin_capture(Device device, Stream stream, GraphLife life = {});
  void end_capture(Device device, Stream stream);
  /// For a caller that may never report the end: this thread is about to begin a capture.
  void expect_capture(Device device, std::optional<Stream> stream, Lifetime lifetime,
                      PoolName name = {}, GraphLife life = {});
  void end_expected_capture(Device device, PoolName name = {});
  bool capturing(Device device);
  /// Lets a capture reuse a block that other streams of it have used. See GraphOrder.
  void set_reuse_in_graphs(bool on);

  /// What another process needs to map the live block that holds `address`.
  Export export_block(Address address);
  void export_pages(const PageRun& run, const PageSink& sink);
  /// Map what another process has exported. `key` stands for it, and each call adds a user.
  Address import_segment(Device device, const std::string& key, std::string_view handle);
  Address import_pages(Device device, const std::string& key, Bytes size, const PageSupply& supply);
  /// After the last user, waits for the device and unmaps. In a capture that is left to a later
  /// call.
  void drop_import(Device device, const std::string& key);

  // These open no device.
  /// Finds the live block that holds `address`.
  std::optional<Placement> locate(Address address, std::optional<Device> hint = {});
  /// The same for a caller who needs one allocation of the driver behind it. Throws if there is
  /// none.
  Placement segment_of(Address address);
  /// `meanwhile` runs at the instant that is described, under the same rules as an Observer.
  std::vector<SegmentView> layout(Device device, std::optional<PoolId> pool = {},
                                  const std::function<void()>& meanwhile = {});
  /// The largest first.
  std::vector<Holder> holders(Device device);
  /// The largest request that idle memory alone could serve.
  Bytes largest_idle(Device device);

  /// The job has ended an iteration.
  void mark_step();
  std::uint64_t steps() const { return steps_; }
  /// The holders that have more at each step, the fastest first. See GrowthWatch::findings().
  std::vector<Growing> growth();

  /// For whoever watches the whole process. Errors from these are tolerated.
  struct Hooks {
    /// Called under the allocator's mutex, before the device's first request.
    void (*on_open)(Device, const Settings&) = nullptr;
    /// Called with no lock held, before the error is thrown.
    void (*on_failure)(const Request&, const Shortage&) = nullptr;
  };
  /// Comes before all else.
  void set_hooks(Hooks hooks) { hooks_ = hooks; }

  /// An observer gets the events of all devices, and none once it has been removed.
  void add_observer(Observer& observer);
  void remove_observer(Observer& observer);

  /// A release that a listener causes is not reported to any. One that another thread is reporting
  /// may still reach a listener after its removal.
  ListenerId add_release_listener(ReleaseListener listener);
  /// False if there is no such listener.
  bool remove_release_listener(ListenerId id);

  /// A limit for one device, as a share of its memory, beside the one in the settings.
  void set_fraction(Device device, double fraction);
  /// The lower of the two, as a share.
  double fraction(Device device);

  Settings settings() const;
  /// Changes all the settings in `text`, or none. Gives those that held before.
  Settings configure(std::string_view text);

  /// Opens the device.
  ModeChoice mode(Device device);
  /// Whether any block of the device may be made of pages. Opens it.
  bool has_pages(Device device);
  /// Chooses each open GPU's mode again, after a change in what the HostSource says.
  void review_modes();
  /// Finds the peers and the libraries that have come without a word. Each miss on a GPU does this.
  void look_around();
  /// The framework may queue work on this stream, which exists now. Opens the device.
  void meet_stream(Device device, Stream stream);
  /// See Backend::in_green_context(). Opens the device.
  bool in_green_context(Device device);
  Ledger& ledger() { return ledger_; }

  /// The end of the job: completes the trace and logs the summary. Calls no driver.
  void finish();

  /// Throws std::logic_error if any structure is inconsistent. For tests, between calls.
  void validate();

 private:
  static std::size_t slot(DeviceType type) { return static_cast<std::size_t>(type); }

  DeviceCache* find(Device device) const {
    const auto index = static_cast<std::size_t>(device.index);
    if (index >= kMostDevices) return nullptr;
    return by_device_[slot(device.type)][index].load(std::memory_order_acquire);
  }
  /// Where this thread's last search ended. Threads may share a slot, which costs only time.
  std::atomic<DeviceCache*>& last_found(DeviceType type) {
    const auto thread = reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer());
    return last_found_[(thread + slot(type)) * 0x9E3779B97F4A7C15 >> 56];
  }
  Address check_and_allocate(const Request& request);
  bool deallocate_near(Address address, Stream stream, Device hint);
  /// Follows each call that may have added to the trace, once that call has unlocked the device.
  void write_trace() {
    if (recorder_ != nullptr) [[unlikely]] {
      write_trace_if_due();
    }
  }
  void write_trace_if_due();
  bool search_and_deallocate(Address address, Stream stream, DeviceType hinted);
  [[noreturn]] static void reject_foreign(Address address);
  DeviceCache& cache(Device device) {
    DeviceCache* const found = find(device);
    return found != nullptr ? *found : open(device);
  }
  DeviceCache& open(Device device);

  void open_to(DeviceCache& owner, int accessor);
  void allow_regions(DeviceCache& cache);
  std::vector<DeviceCache*> to_pause();
  std::uint64_t accessors_of(Device device) const {
    return accessors_[slot(device.type)][static_cast<std::size_t>(device.index)];
  }
  Placement require_live(Address address);
  Backend& backend_for(Device device) TALLY_REQUIRES(mutex_);
  static void require_device(Backend& backend, Device device);
  ModeChoice pick_mode(Backend& backend, Device device, const std::optional<Paging>& known)
      TALLY_REQUIRES(mutex_);
  void tune(DeviceCache& cache) TALLY_REQUIRES(mutex_);
  void tune_all() TALLY_REQUIRES(mutex_);
  void drop_observer(Observer& observer) noexcept TALLY_REQUIRES(mutex_);
  void report_failure(const Request& request, const Shortage& shortage);
  void report_release(const Release& release);
  void set_log(bool on) TALLY_REQUIRES(mutex_);
  void log_summary();
  template <typename Visit>
  bool any_cache(Visit visit) const TALLY_NO_LOCK_ANALYSIS {
    const std::size_t count = cache_count_;
    for (std::size_t i = 0; i < count; ++i) {
      if (visit(*caches_[i])) return true;
    }
    return false;
  }

  void after_fork();

  mutable Mutex mutex_;
  const BackendSource backend_source_;
  const HostSource host_source_;
  const GpuGuesser guess_gpu_;
  const HostVersion host_version_;
  std::atomic<std::uint64_t> reviewed_host_version_ =
      host_version_ != nullptr ? host_version_() : 0;
  Settings settings_ TALLY_GUARDED_BY(mutex_);
  std::map<Device, double> fractions_ TALLY_GUARDED_BY(mutex_);
  std::vector<Observer*> observers_ TALLY_GUARDED_BY(mutex_);
  std::map<ListenerId, ReleaseListener> listeners_ TALLY_GUARDED_BY(mutex_);
  std::uint64_t listeners_ever_ TALLY_GUARDED_BY(mutex_) = 0;
  Ledger ledger_;
  std::array<std::shared_ptr<Backend>, kDeviceTypes> backends_ TALLY_GUARDED_BY(mutex_);
  std::array<Bytes, kDeviceTypes> smallest_gpu_ TALLY_GUARDED_BY(mutex_){};
  std::array<bool, kDeviceTypes> timer_allowed_ TALLY_GUARDED_BY(mutex_){};
  bool reuse_in_graphs_ TALLY_GUARDED_BY(mutex_) = false;
  std::unique_ptr<Recorder> recorder_;  // set before the first device is published

  // Both only grow, and are read without the mutex.
  std::array<std::array<std::atomic<DeviceCache*>, kMostDevices>, kDeviceTypes> by_device_{};
  std::array<std::unique_ptr<DeviceCache>, std::size_t{kDeviceTypes} * kMostDevices> caches_;
  std::atomic<std::size_t> cache_count_ = 0;
  std::array<std::atomic<DeviceCache*>, 256> last_found_{};

  /// For each GPU, a bit for each device that may reach it.
  std::array<std::array<std::atomic<std::uint64_t>, kMostDevices>, kDeviceTypes> accessors_{};
  /// Those of them whose streams it counts.
  std::array<std::array<std::atomic<std::uint64_t>, kMostDevices>, kDeviceTypes> counted_peers_{};
  std::atomic<std::uint64_t> last_pool_ = 0;
  Hooks hooks_;
  std::atomic<std::uint64_t> steps_ = 0;
  Mutex growth_mutex_;  // comes before a device's locks
  GrowthWatch<std::tuple<Device, Tag, Site>> growth_ TALLY_GUARDED_BY(growth_mutex_);
  std::atomic<bool> log_ = false;
  std::optional<ToleratedErrorLog> error_log_ TALLY_GUARDED_BY(mutex_);
  std::optional<Timer> timer_{[this] { return run_timer_step(); }};
  // The last member, so that a child never runs it on a partly constructed allocator.
  ForkGuard::Entry in_child_{[this] { after_fork(); }};
};

}  // namespace tally
