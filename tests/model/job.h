// A seeded random job, played against one allocator with a Witness checking every step.
//
// Its threads share all blocks, streams and pools. A thread holds the job's mutex through a step,
// and lets go of it around the allocator's calls, so those overlap. A step that no program could
// take beside another, such as destroying a stream, waits until it is alone.
#pragma once

#include <absl/cleanup/cleanup.h>

#include <condition_variable>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <thread>

#include "allocator/allocator.h"
#include "allocator/checkpoint.h"
#include "tests/model/witness.h"

namespace tally::test {

/// How often each thing has really happened, so that a test cannot pass by doing nothing.
using Coverage = std::map<std::string_view, std::uint64_t>;

class Job {
 public:
  struct Options {
    std::string rig;
    std::string mode;
    std::uint32_t seed = 0;
    int threads = 1;
    bool durable_streams = false;
    bool driver_fails = false;
    /// The share of the job that is spent as a training loop spends it: on a few sizes, with
    /// little else going on.
    double calm = 0;
    std::uint64_t steps_per_audit = 1;
  };

  explicit Job(const Options& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Goes on until the allocator has had `operations` calls in all, or the test has failed.
  void play(std::uint64_t operations);
  /// Frees everything, and checks that all of it goes back.
  void finish(Coverage& coverage);

  std::uint64_t operations() const { return operations_; }
  Witness::Holdings holdings() const { return witness_->holdings(); }

 private:
  static constexpr Bytes kMemory = 640 * kMiB;
  // Those who have the witness keep memory. A pool goes by its id.
  enum Keeper : std::int64_t { kCapture = -1, kImport = -2 };

  struct JobStream {
    int device = 0;
    Stream handle = Stream::kDefault;
    Witness::StreamId id = 0;
  };

  struct Block {
    Address address = 0;
    Bytes size = 0;
    Device device;
    JobStream stream;
    PoolId pool = PoolId::kNone;
    std::optional<std::uint8_t> pattern;
    std::set<Witness::StreamId> recorded;
    std::uint64_t serial = 0;
    Region region = nullptr;
    bool paused = false;
    bool for_library = false;  // made in a capture, with no pool named
  };

  struct Capture {
    JobStream stream;
    bool announced = false;
    bool expected = false;  // announced in the way that needs no word of its end
    std::thread::id thread = std::this_thread::get_id();  // which alone may end it
  };

  struct Saved {
    Checkpoint checkpoint;
    std::vector<Block> blocks;
  };

  struct Shared {
    Block block;
    Export handle;
    std::vector<Witness::Physical> physical;
    std::string key;
    Address imported = 0;  // the block's address in the import
    int users = 0;
  };

  struct Step {
    void (Job::*take)();
    std::uint64_t per_mille;
    std::uint64_t calm_per_mille;
    bool alone;
  };

  // job.cpp
  void take_turn(std::unique_lock<std::mutex>& lock, void (Job::*step)(), bool alone);
  const Step& choose_step();
  void change_season();
  void retune();
  void change_limit();
  void release();
  void run_timer();
  void audit();
  void check_cache_limit();
  void count_allocation(Device device, Bytes size);
  void count_free(Device device, Bytes size);

  // job_blocks.cpp
  Bytes random_size();
  void allocate();
  void serve(const Request& request, const JobStream& stream);
  void adopt(Block block);
  void reserve();
  void visit_pattern(const Block& block, const JobStream& stream, decltype(&Rig::fill) kernel,
                     std::optional<Witness::StreamId> also_ordered = {});
  bool can_read(const Block& block, const JobStream& stream) const;
  void use_on_another_stream();
  void look_up();
  Block take_block(std::size_t index);
  void free_any();
  void free(const Block& block);
  void free_wrongly();

  // job_streams.cpp
  void order(const JobStream& waiter, const JobStream& stream);
  void make_progress();
  void toggle_capture();
  void begin_capture();
  void end_capture();
  bool visit_stream(const JobStream& stream);
  bool visit_all_streams();
  void add_stream(int device);
  void replace_stream();

  // job_pools.cpp
  void toggle_pool();
  void drop_pool();
  void stop_shrinking(PoolId pool);
  std::vector<Block> blocks_of(PoolId pool) const;
  void save_pool();
  void restore_pool();

  // job_regions.cpp
  Region random_region();
  void relocate();
  PauseTarget some_blocks();
  static bool is_meant(const PauseTarget& target, const Block& block);
  void pause();
  void resume();
  void bring_back();
  void note_places();

  // job_sharing.cpp
  void share();
  void export_block();
  void import_block();
  void read_import();
  void drop_import();

  /// For each call that counts as an operation.
  Allocator& allocator() {
    operations_.fetch_add(1, std::memory_order_relaxed);
    return *allocator_;
  }

  /// Lets the other threads go on during `call`, which therefore must not touch the job.
  template <typename Call>
  auto concurrently(Call call) {
    if (stepping_ == 0) return call();
    if (calling_++ > 0) ++coverage_["overlapping calls"];
    mutex_.unlock();
    const absl::Cleanup back = [this] {
      mutex_.lock();
      --calling_;
    };
    return call();
  }

  /// Gives the error's code. A driver's error has to be an injected one, and any other `allowed`.
  template <typename Call>
  std::optional<Errc> failure_of(Call call, std::initializer_list<Errc> allowed = {}) {
    const std::uint64_t failures = witness_->failures;
    try {
      call();
      return {};
    } catch (const Error& error) {
      const bool injected = error.code() == Errc::kDriver && witness_->failures != failures;
      if (!injected && std::ranges::count(allowed, error.code()) == 0) throw;
      return error.code();
    }
  }

  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  bool chance(double probability) { return static_cast<double>(random_()) < probability * 0x1p64; }
  template <typename Item>
  Item& pick(std::vector<Item>& items) {
    return items[below(items.size())];
  }

  bool capturing(const JobStream& stream) const {
    return capture_ && capture_->stream.id == stream.id;
  }
  bool is_durable(const JobStream& stream) const {
    return options_.durable_streams || stream.handle == Stream::kDefault ||
           known_durable_ == stream.id;
  }
  Device device_of(int index) const { return {witness_->type(), index}; }
  Bytes unit() const { return rig_->is_gpu() ? 512 : 64; }

  const Options options_;
  const std::unique_ptr<Rig> rig_;
  const std::shared_ptr<Witness> witness_;
  std::optional<Allocator> allocator_;
  std::atomic<std::uint64_t> operations_ = 0;

  std::mutex mutex_;
  std::condition_variable turn_;
  int stepping_ = 0;  // threads in a step that is not taken alone
  int calling_ = 0;
  int awaiting_solitude_ = 0;

  std::mt19937_64 random_;
  Coverage coverage_;
  std::uint64_t steps_ = 0;
  std::uint64_t audits_ = 0;
  std::vector<Bytes> calm_sizes_;  // empty unless the season is calm
  std::map<Device, Tally> expected_;
  std::vector<Block> blocks_;
  std::uint64_t last_serial_ = 0;
  Address last_freed_ = 0;

  std::vector<JobStream> streams_;
  Witness::StreamId next_id_ = 0;
  std::optional<Witness::StreamId> promised_;  // never to be destroyed
  std::optional<Witness::StreamId> known_durable_;
  std::optional<Capture> capture_;

  std::vector<PoolId> pools_;
  std::set<PoolId> shrinking_;  // those whose idle memory may still go back
  std::optional<Saved> saved_;

  // Closing an import waits for the whole device, and so may unmapping a dropped pool. A job that
  // does either has to announce its captures.
  bool announces_all_ = false;
  std::optional<Shared> shared_;

  std::array<std::string, 2> regions_{"one", "other"};
  bool any_paused_ = false;  // perhaps only the idle memory of a pool
};

}  // namespace tally::test
