// Serves PyTorch's pinned tensors. Those from before it came stay with PyTorch's own allocator, to
// which it passes whatever it does not know.
#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>
#include <set>
#include <thread>

#include "adapters/torch/cuda_blocks.h"
#include "adapters/torch/figures.h"
#include "base/mutex.h"

namespace tally::torch {
namespace {

c10::CachingAllocator::DurationStat microseconds_of(const Durations& it) {
  const auto micros = [](Nanos time) { return time.count() / 1000; };
  return {micros(it.total), micros(it.most), micros(it.least), static_cast<std::int64_t>(it.count)};
}

History& pinned_history() {
  static auto* const history = new History(true);
  return *history;
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  explicit PinnedAllocator(HostAllocator* previous) : previous_(previous) {}

  // No stream is named: PyTorch calls record_event for each one that uses the block.
  c10::DataPtr allocate(std::size_t size) override {
    const History::Scope scope(pinned_history(), RecordContext::STATE);
    try {
      void* const pointer = pointer_to(bridge->allocate({size, kPinnedHost, kNoStream}));
      return {pointer, pointer, &free, c10::DeviceType::CPU};
    } catch (const Error& error) {
      throw_for_torch(error);
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free; }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  // The context finds a block at once. A tensor made from another's memory has only its pointer.
  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    for (const void* const inside : {context, pointer}) {
      const std::optional<Placement> found =
          bridge->figures().locate(address_of(inside), kPinnedHost);
      if (found && found->device == kPinnedHost) return record_use(inside, CUDAStream(stream));
      if (found) break;
    }
    return previous_->record_event(pointer, context, stream);
  }

  void empty_cache() override {
    bridge->release(kPinnedHost);
    previous_->empty_cache();
  }

  at::HostStats get_stats() override {
    const Statistics statistics = bridge->figures().statistics(kPinnedHost);
    at::HostStats stats;
#if TALLY_TORCH >= 210
    stats.active_requests = stat_of(statistics.blocks.active(Unit::kBlocks).all);
    stats.active_bytes = stat_of(statistics.blocks.active(Unit::kBytes).all);
    stats.allocations = stat_of(statistics.segments.all);
    stats.allocated_bytes = stat_of(statistics.reserved.all);
#else
    stats.allocation = stat_of(statistics.blocks.active(Unit::kBlocks).all);
    stats.allocated_bytes = stat_of(statistics.blocks.active(Unit::kBytes).all);
    stats.segment = stat_of(statistics.segments.all);
    stats.reserved_bytes = stat_of(statistics.reserved.all);
#endif
    stats.host_alloc_time = microseconds_of(statistics.driver_allocations);
    stats.host_free_time = microseconds_of(statistics.driver_frees);
    stats.num_host_alloc = stats.host_alloc_time.count;
    stats.num_host_free = stats.host_free_time.count;
    return stats;
  }

  void reset_accumulated_stats() override { bridge->figures().reset_totals(kPinnedHost); }
  void reset_peak_stats() override { bridge->figures().reset_peaks(kPinnedHost); }

#if TALLY_TORCH >= 211
  void begin_allocate_to_pool(c10::MempoolId_t pool,
                              std::function<bool(c10::Stream)> filter) override {
    bridge->pools().begin_scope(kPinnedHost, pool,
                                [accepts = std::move(filter)](Stream /*unnamed*/) {
                                  return accepts(c10::cuda::getCurrentCUDAStream());
                                },
                                {});
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    bridge->pools().end_scope(kPinnedHost, pool, {});
  }

  void release_pool(c10::MempoolId_t pool) override {
    if (bridge->pools().references(kPinnedHost, pool) == 0) {
      previous_->release_pool(pool);
      return;
    }
    bridge->pools().release(kPinnedHost, pool);
#if TALLY_TORCH >= 216
    if (is_host_mem_pool(pool) && get_pool_use_count(pool) == 0)
      bridge->pools().return_released(kPinnedHost, pool);
#endif
  }
#endif

#if TALLY_TORCH >= 214
  void record_history(bool enabled, native::CreateContextFn recorder, std::size_t most_entries,
                      RecordContext when, bool clear) override {
    pinned_history().configure({enabled, recorder, most_entries, when, {}}, clear);
    // It goes on keeping the history of memory that was pinned from outside.
    previous_->record_history(enabled, recorder, most_entries, when, clear);
  }

  bool is_history_enabled() const override { return pinned_history().enabled(); }

  void record_external_register(void* pointer, std::size_t size) override {
    previous_->record_external_register(pointer, size);
  }

  void record_external_unregister(void* pointer) override {
    previous_->record_external_unregister(pointer);
  }

  // PyTorch never splits pinned memory, so its snapshots have a segment for each block.
  std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
    auto segments = previous_->get_segments();
    History::Moment moment = pinned_history().capture(kPinnedHost, false);
    for (const SegmentView& segment : moment.segments) {
      for (const BlockView& block : segment.blocks) {
        auto& info = segments.emplace_back();
        info.address = block.address;
        info.size = block.size;
        info.allocated = block.state == BlockView::State::kLive;
        info.active = block.state != BlockView::State::kFree;
        info.owner_private_pool_id = segment.pool_name;
        info.context_when_allocated = moment.block_stacks[block.address];
#if TALLY_TORCH >= 216
        info.requested_size = block.requested;
#endif
      }
    }
    return segments;
  }

  std::vector<TraceEntry> get_traces() override {
    const std::vector<TraceEntry> ours = pinned_history().capture(kPinnedHost, true).entries;
    std::vector<TraceEntry> entries = previous_->get_traces();
    entries.insert(entries.end(), ours.begin(), ours.end());
    std::stable_sort(entries.begin(), entries.end(), [](const auto& left, const auto& right) {
      return left.time_.t_ < right.time_.t_;
    });
    return entries;
  }
#endif

#if TALLY_TORCH >= 216
  void create_pool(c10::MempoolId_t pool) override {
    bridge->pools().retain(kPinnedHost, pool, nullptr);
    const MutexLock lock(mutex_);
    user_pools_.insert(pool);
  }

  bool is_host_mem_pool(c10::MempoolId_t pool) override {
    const MutexLock lock(mutex_);
    return user_pools_.contains(pool);
  }

  int get_pool_use_count(c10::MempoolId_t pool) override {
    return bridge->pools().references(kPinnedHost, pool);
  }

  bool retain_pool(c10::MempoolId_t pool) override {
    if (!is_live_user_pool(pool)) return false;
    bridge->pools().retain(kPinnedHost, pool, nullptr);
    return true;
  }

  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    TORCH_CHECK(is_live_user_pool(pool),
                "the host memory pool does not exist, or has been released");
    bridge->pools().begin_scope(
        kPinnedHost, pool, [](Stream /*any*/) { return true; }, std::this_thread::get_id());
    thread_routes().push_back(pool);
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    std::vector<c10::MempoolId_t>& routes = thread_routes();
    TORCH_CHECK(!routes.empty() && routes.back() == pool,
                "a thread's host memory pools must be left in reverse order");
    routes.pop_back();
    end_thread_route(pool);
  }
#endif

 private:
  static void free(void* pointer) {
    print_failure([pointer] {
      const History::Scope scope(pinned_history(), RecordContext::ALL);
      TORCH_CHECK(bridge->deallocate_if_ours(address_of(pointer), kPinnedHost),
                  "invalid pinned pointer: ", pointer);
    });
  }

#if TALLY_TORCH >= 216
  bool is_live_user_pool(c10::MempoolId_t pool) {
    return is_host_mem_pool(pool) && get_pool_use_count(pool) > 0;
  }

  void end_thread_route(c10::MempoolId_t pool) {
    bridge->pools().end_scope(kPinnedHost, pool, std::this_thread::get_id());
    release_pool(pool);
  }

  /// Those that a thread leaves open end with it.
  std::vector<c10::MempoolId_t>& thread_routes() {
    struct Routes {
      PinnedAllocator& owner;
      std::vector<c10::MempoolId_t> pools;
      ~Routes() {
        for (const auto& pool : pools) print_failure([&] { owner.end_thread_route(pool); });
      }
    };
    thread_local Routes routes{*this, {}};
    return routes.pools;
  }

  Mutex mutex_;
  std::set<c10::MempoolId_t> user_pools_ TALLY_GUARDED_BY(mutex_);
#endif

  HostAllocator* const previous_;
};

}  // namespace

TALLY_ENTRY const char* tally_torch_serve_pinned(Bridge* given) {
  return enter(given, [] {
    static auto* const allocator = new PinnedAllocator(at::getHostAllocator(at::kCUDA));
    at::setHostAllocator(at::kCUDA, allocator, 1);
    CudaBlocks::instance().pinned_is_served = true;
  });
}

}  // namespace tally::torch
