// The allocator of one device. It owns the device's two locks (see base/device_locks.h) and all the
// parts of its cache, and hands each part the others that it uses. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "accounting/journal.h"
#include "allocator/device/miss_handler.h"
#include "allocator/device/mode_choice.h"
#include "allocator/device/request.h"
#include "allocator/heap/live_table.h"
#include "allocator/memory/paused_pages.h"
#include "allocator/reclaim/releases.h"
#include "allocator/sharing/exports.h"
#include "allocator/sharing/imports.h"

namespace tally {

/// The settings that can change while a device is in use, worked out for that device.
struct Tuning {
  Bytes threshold = 0;
  ReleasePolicy policy = ReleasePolicy::kStrict;
  Bytes limit = kUnlimited;
  Cause limit_cause = Cause::kSetting;  ///< Of what a lower limit gives back at once.
  Bytes cache_limit = kUnlimited;
  Moves moves = Moves::kOn;
  bool trim = false;
  bool timer = false;
  bool reuse_in_graphs = false;
  Bytes overflow = 0;
  bool quiet = false;  ///< No word of the first overflow.
};

/// What a cache needs of its allocator. The functions are called with no lock held.
struct CacheOwner {
  ReleaseListener on_release;
  std::function<void()> wake_timer;  ///< run_timer_step() has to be called again.
  std::function<void()> on_miss;
  std::atomic<std::uint64_t>& last_pool;
};

class DeviceCache {
 public:
  DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
              CacheOwner owner);
  DeviceCache(const DeviceCache&) = delete;
  DeviceCache& operator=(const DeviceCache&) = delete;
  /// Returns all idle memory. Blocks that are still live stay mapped, as work may be using them.
  ~DeviceCache();

  Device device() const { return device_; }
  Backend& backend() const { return backend_; }
  Bytes capacity() const { return capacity_; }
  bool forked() const { return forked_; }

  // Blocks. The two inline functions are in hit_path.h.
  /// For a request that is_plain().
  inline Address allocate_plain(const Request& request);
  /// The size is not 0, and the alignment is 0 or a power of two.
  Address allocate(const Request& request);
  /// False if no live block starts at `address`. `stream` may be kOwnStream or kNoStream.
  inline bool deallocate(Address address, Stream stream);
  /// `stream_devices` has a bit for each device on which the handle may name a stream. False if no
  /// live block starts at `address`.
  bool record_stream(Address address, std::uint64_t stream_devices, Stream handle,
                     Lifetime lifetime);
  void reserve(Bytes size, Stream handle);
  void meet_stream(Stream handle);

  // Settings.
  ModeChoice mode();
  /// For the requests to come; live blocks stay as they are.
  void set_mode(ModeChoice mode);
  /// What the trial of pages found, if the device has ever been set to use them.
  std::optional<Paging> paging();
  bool has_pages() const { return has_pages_; }
  void tune(const Tuning& tuning);
  /// From now on requests may name a region.
  void allow_regions(const Paging& paging);
  bool allows_regions() const { return allows_regions_; }

  // In device_cache_pauses.cpp. Pauses and resumes are in PauseTransaction.
  /// `peers` has a bit for each device that may reach this one's memory. Gives the bytes of the
  /// live blocks moved.
  Bytes bring_back(std::uint64_t peers);
  bool may_have_paused();
  /// PausedPages::prune() for a release on request, unless that would have to wait for a capture or
  /// another thread.
  void prune_paused();

  // Releases.
  void release();
  void return_pools(PoolName name);
  /// Runs a release that is owed, if the job has made no call since the last step. Says how soon
  /// the next step is wanted, or nothing if that can wait for `wake_timer`.
  std::optional<Nanos> run_timer_step();

  // Pools.
  void create_pool(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name);
  void set_pool_option(PoolId id, PoolOption option, bool on);
  void add_pool_references(PoolId id, int change);

  // Captures.
  void begin_capture(Stream stream, GraphLife life);
  void end_capture(Stream stream);
  void expect_capture(std::optional<Stream> stream, Lifetime lifetime, PoolName name,
                      GraphLife life);
  void end_expected_capture(PoolName name);
  bool capturing();

  // Peers and other processes.
  void open_to(int accessor);
  /// See StreamTable::add_peer().
  void count_streams_of(int peer);
  Exports& exports();
  Imports& imports();
  /// Takes one user from an import, and closes it if that was the last.
  void drop_import(const std::string& key);

  // Views, in device_cache_views.cpp.
  /// Whether `address` is anywhere in this device's memory.
  bool covers(Address address);
  /// Finds the live block that holds `address`.
  std::optional<Placement> locate(Address address);
  std::vector<SegmentView> layout(std::optional<PoolId> pool,
                                  const std::function<void()>& meanwhile);
  std::vector<Holder> holders();
  /// The largest request that idle memory alone could serve.
  Bytes largest_idle();
  /// Throws std::logic_error if the structures and the ledger disagree. No miss may be under way.
  void validate();

  void note_step(std::uint64_t number);
  void add_observer(Observer& observer);
  void remove_observer(Observer& observer) noexcept;

  /// Called in a forked child, before it has a second thread.
  void after_fork();

 private:
  friend class PauseTransaction;
  using Naming = StreamTable::Naming;

  /// A scope in which one thread alone pauses, resumes or brings back.
  class Turn {
   public:
    explicit Turn(DeviceCache& cache) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { taken_ = false; }

   private:
    bool& taken_;
  };

  // In device_cache_pauses.cpp.
  /// For all GPUs, as pinned memory is freed and peers are waited for. `action` is a verb.
  DevicePass demand_pass(std::string_view action) TALLY_REQUIRES(device_lock);

  /// Gives nothing if `step` lacks device memory even after a flush, which is tried unless
  /// `flushed`.
  std::optional<Bytes> with_room(const std::function<Bytes()>& step, bool& flushed)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  // In hit_path.h.
  inline Address hand_out(Range* block, FreeList& free_list, const Request& request, bool on_device)
      TALLY_REQUIRES(device_lock);
  /// Whether the block can go straight back to its free list, with no call to the driver.
  inline bool is_plain_free(const Range& block, Stream stream) const TALLY_REQUIRES(device_lock);
  inline void end_life(Range*& entry, bool on_device) TALLY_REQUIRES(device_lock);
  inline bool maintenance_due_after_free() TALLY_REQUIRES(device_lock);

  // In device_cache_blocks.cpp.
  /// `searched` is a free list that has just been found to have no fit, or null.
  Address allocate_slowly(const Request& request, const FreeList* searched)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  Range* find_fit(const Miss& miss) const;
  Range* claim_after_miss(const Miss& miss, const Request& request) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void deallocate_slowly(Range*& entry, Stream handle) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void publish_allocation(const Range& block, const Request& request) noexcept
      TALLY_REQUIRES(device_lock);
  void publish_plain_free(const Range& block) noexcept TALLY_REQUIRES(device_lock);

  StreamState& resolve(Stream handle, Naming naming, Lifetime lifetime = Lifetime::kUnknown)
      TALLY_REQUIRES(device_lock);
  void run_maintenance(StreamState& caller, bool ends_capture = false) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void announce(StreamState& stream, GraphLife life, std::optional<PoolName> name)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void note_pool_call(Pool* pool, int change_in_blocks) TALLY_REQUIRES(device_lock);
  void learn_paging(const Paging& paging) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void refuse_if_forked() const;

  // What a hit uses comes first.
  DeviceMutex mutex_;
  // The default stream's free lists. Null while every call has to take the slow path.
  FreeLists* hit_lists_ TALLY_GUARDED_BY(device_lock) = nullptr;
  Backend& backend_;
  const Device device_;
  const Bytes unit_ = block_unit_of(device_);
  const Bytes capacity_;
  MaintenanceSchedule schedule_ TALLY_GUARDED_BY(device_lock){backend_};
  Journal journal_ TALLY_GUARDED_BY(device_lock);
  LiveTable live_ TALLY_GUARDED_BY(device_lock);
  Heap heap_ TALLY_GUARDED_BY(device_lock){journal_};
  MappingMutex mapping_mutex_{mutex_};

  StreamTable streams_ TALLY_GUARDED_BY(device_lock);
  const CacheOwner owner_;
  Captures captures_ TALLY_GUARDED_BY(device_lock){backend_, mutex_, streams_};
  GraphMemory graph_memory_ TALLY_GUARDED_BY(device_lock){*backend_.gate(), streams_.device()};
  Fences fences_{backend_, mutex_, streams_, captures_};
  PendingBlocks pending_ TALLY_GUARDED_BY(device_lock){backend_, heap_,     journal_,
                                                       streams_, captures_, fences_};
  IdleStreams idle_streams_ TALLY_GUARDED_BY(device_lock){heap_, graph_memory_, streams_, fences_};

  Budget budget_ TALLY_GUARDED_BY(device_lock);
  Pools pools_ TALLY_GUARDED_BY(device_lock){device_, mutex_, journal_, owner_.last_pool};
  Pager pager_{backend_, device_.index, mutex_,   heap_,  journal_,
               budget_,  pools_,        streams_, fences_};
  Segments segments_{backend_, device_, mutex_, heap_, journal_.tally(), budget_, pools_, fences_};
  PausedPages paused_{backend_,      device_.index, mutex_,   mapping_mutex_, heap_,
                      graph_memory_, journal_,      streams_, budget_,        pager_};
  HostPages host_pages_{backend_, device_.index, mutex_,  mapping_mutex_, heap_,
                        journal_, streams_,      budget_, pager_};

  Reclaimer reclaimer_{backend_,      mutex_,   mapping_mutex_, heap_,     graph_memory_,
                       streams_,      journal_, captures_,      fences_,   pending_,
                       idle_streams_, pools_,   pager_,         segments_, schedule_};
  Releases releases_{device_,   backend_, mapping_mutex_, journal_,
                     captures_, fences_,  reclaimer_,     schedule_};
  Overflow overflow_{backend_,  device_, mutex_,      heap_,     journal_,
                     captures_, pager_,  host_pages_, reclaimer_};
  MissHandler misses_{backend_, device_,  mutex_,    mapping_mutex_, heap_,
                      journal_, streams_, captures_, fences_,        budget_,
                      pools_,   pager_,   segments_, reclaimer_,     overflow_};

  Exports exports_{backend_, device_, pager_, mapping_mutex_};
  Imports imports_{backend_, device_};

  ModeChoice mode_ TALLY_GUARDED_BY(device_lock);
  Paging paging_ TALLY_GUARDED_BY(device_lock);
  std::atomic<bool> has_pages_ = false;
  std::atomic<bool> allows_regions_ = false;
  bool turn_taken_ TALLY_GUARDED_BY(device_lock) = false;

  struct TimerState {
    bool on = false;
    bool awake = false;  // it will come again by itself

    std::uint64_t calls_at_last_step = 0;
    // Listeners run only inside the program's own calls, so they hear of this at the next one.
    std::optional<Release> unreported;
  };
  TimerState timer_ TALLY_GUARDED_BY(device_lock);

  bool forked_ = false;  // set while the process has one thread
};

}  // namespace tally
