// Takes the place of PyTorch's CUDA caching allocator.
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include <algorithm>
#include <map>
#include <utility>

#include "adapters/torch/cuda_blocks.h"
#include "adapters/torch/figures.h"
#include "adapters/torch/plugin_source.h"
#include "adapters/torch/scope_relay.h"

namespace tally::torch {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

struct SavedPool final : native::AllocatorState {
  explicit SavedPool(Checkpoint saved) : checkpoint(std::move(saved)) {}
  Checkpoint checkpoint;
};

class CudaAllocator final : public native::CUDAAllocator {
 public:
  explicit CudaAllocator(CUDAAllocator* previous) : previous_(previous) {}

  // ---- Set-up ----

  std::string name() override { return "tallyalloc"; }
  bool initialized() override { return device_count_ > 0; }

  void init(int device_count) override {
    bridge->set_up().note_torch_starting();
    CudaBlocks::review_settings();
    for (; device_count_ < device_count; ++device_count_) {
#if TALLY_TORCH >= 210
      bridge->set_up().set_fraction(gpu(device_count_),
                                    native::CUDAAllocatorConfig::per_process_memory_fraction());
#endif
    }
  }

  void enable(bool value) override { enabled_ = value; }
  bool isEnabled() const override { return enabled_; }

  double getMemoryFraction(DeviceIndex device) override {
    return bridge->set_up().fraction(known(device));
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    bridge->set_up().set_fraction(known(device), fraction);
  }

  // ---- Blocks ----

  c10::DataPtr allocate(std::size_t size) override {
    // current_device() is this, with a check that costs as much again when all is well.
    DeviceIndex index = 0;
    if (const cudaError_t error = c10::cuda::GetDevice(&index); error != cudaSuccess) {
      C10_CUDA_CHECK(error);
    }
    const c10::Device device(c10::kCUDA, index);
    if (!caching()) {
      void* const pointer = blocks_.allocate_uncached(size);
      return {pointer, pointer, &CudaBlocks::delete_uncached, device};
    }
    void* const pointer = allocate_on(size, c10::cuda::getCurrentCUDAStream(index));
    return {pointer, pointer, &CudaBlocks::delete_block, device};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return caching() ? &CudaBlocks::delete_block : &CudaBlocks::delete_uncached;
  }

  void* raw_alloc(std::size_t size) override { return allocate(size).release_context(); }

  void* raw_alloc_with_stream(std::size_t size, cudaStream_t stream) override {
    const CUDAStream current = c10::cuda::getCurrentCUDAStream();
    if (!caching() || stream == current.stream()) return raw_alloc(size);
    return blocks_.allocate(size, current.device_index(), stream, Lifetime::kUnknown);
  }

  void raw_delete(void* pointer) override {
    TORCH_CHECK(blocks_.free(pointer) || blocks_.free_uncached(pointer),
                "invalid device pointer: ", pointer);
  }

  void recordStream(const c10::DataPtr& pointer, CUDAStream stream) override {
    if (pointer.get_deleter() == &CudaBlocks::delete_block) record_use(pointer.get(), stream);
  }

  void emptyCache(MempoolId_t pool) override {
    const History::Scope scope(blocks_.history, RecordContext::ALL);
    CudaBlocks::review_settings();
    if (pool == MempoolId_t{}) {
      bridge->release(kGpuType);
    } else {
      bridge->pools().return_released(kGpuType, pool);
    }
  }

  void* getBaseAllocation(void* pointer, std::size_t* size) override {
    const Placement segment = bridge->figures().segment_of(address_of(pointer));
    if (size != nullptr) *size = segment.span;
    return pointer_to(segment.base);
  }

#if TALLY_TORCH >= 213
  c10::DataPtr allocateWithAddress(std::size_t size, void* address) override {
    TORCH_CHECK(caching() && address != nullptr,
                "allocateWithAddress needs an address, and caching");
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* const pointer = allocate_on(size, stream, address);
    return {pointer, pointer, raw_deleter(), stream.device()};
  }
#endif

#if TALLY_TORCH >= 216
  // With no capture named, a pool's block is cloned at once, which is always right.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* pointer) const override {
    const std::optional<Placement> found = bridge->figures().locate(address_of(pointer), gpu(0));
    if (!found || !found->device.is_gpu()) return {};
    const DeviceIndex device = torch_index(found->device);
    cudaStream_t handle = cuda_stream(found->block.stream);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    if (stream.stream() != handle) stream = c10::cuda::getStreamFromExternal(handle, device);
    return c10::AllocationStreamInfo{stream, 0, found->pooled};
  }
#endif

  // ---- Copies, peers and other processes ----

  // On the stream that the new block belongs to, where its last user's work may still be queued.
  void copy_data(void* to, const void* from, std::size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice,
                                   c10::cuda::getCurrentCUDAStream()));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device,
                          std::size_t size, cudaStream_t stream, bool peers) override {
    if (!peers && to_device != from_device &&
        (bridge->has_pages(gpu(to_device)) || bridge->has_pages(gpu(from_device)))) {
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    bridge->enable_peer(gpu(device), gpu(peer));
  }

  native::ShareableHandle shareIpcHandle(void* pointer) override {
    SharedBlock shared = bridge->share(address_of(pointer));
    return {static_cast<std::ptrdiff_t>(shared.offset), std::move(shared.handle)};
  }

  // PyTorch's own allocator can open its expandable segments without having been started.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    std::shared_ptr<void> mapping = bridge->open_shared(gpu(c10::cuda::current_device()), handle);
    return mapping != nullptr ? mapping : previous_->getIpcDevPtr(std::move(handle));
  }

  // ---- Pools and graphs ----

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    // Before 2.13 nothing says whether this is for a capture, but the filter does: PyTorch captures
    // the current stream, and a capture's filter accepts no stream until it has begun.
    const CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    const bool for_capture = !filter(current.stream());
    bridge->pools().begin_scope(
        known(device), pool,
        [accepts = std::move(filter)](Stream it) { return accepts(cuda_stream(it)); }, {});
    if (for_capture) {
      bridge->pools().begin_capture(gpu(device),
                                    {stream_of(current.stream()), lifetime_of(current)}, pool);
    }
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    bridge->pools().end_scope(known(device), pool, {});
    bridge->pools().end_capture(gpu(device), pool);
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    bridge->pools().release(known(device), pool);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return bridge->pools().references(known(device), pool);
  }

#if TALLY_TORCH >= 211
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> plugin) override {
    retain_pool(device, pool, source_of(std::move(plugin)));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    if (!lends && getPoolUseCount(device, pool) == 0) return;
    bridge->pools().set_option(known(device), pool, &PoolOptions::lends, lends);
  }
#else
  // The Python package keeps the plug-in alive.
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* plugin) override {
    retain_pool(device, pool, source_of({std::shared_ptr<void>(), plugin}));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) override {
    bridge->pools().set_option(known(device), pool, &PoolOptions::lends, true);
  }
#endif

#if TALLY_TORCH >= 210
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    bridge->pools().set_option(known(device), pool, &PoolOptions::unsplit, true);
  }
#endif

#if TALLY_TORCH >= 213
  void markCaptureBegin(DeviceIndex device) override {
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    bridge->pools().begin_capture(known(device), {stream_of(stream.stream()), lifetime_of(stream)},
                                  {});
  }

  void markCaptureEnd(DeviceIndex device) override {
    bridge->pools().end_capture(known(device), {});
  }
#endif

  std::shared_ptr<native::AllocatorState> getCheckpointState(DeviceIndex device,
                                                             MempoolId_t pool) override {
    return std::make_shared<SavedPool>(bridge->pools().take_checkpoint(known(device), pool));
  }

  native::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<native::AllocatorState> state) override {
    const auto* const saved = dynamic_cast<const SavedPool*>(state.get());
    TORCH_CHECK(saved != nullptr && saved->checkpoint.device == known(device),
                "the checkpoint is not one that tallyalloc took on this device");
    const History::Scope scope(blocks_.history, RecordContext::STATE);
    native::CheckpointDelta delta;
    for (const BlockView& block : bridge->pools().restore_checkpoint(saved->checkpoint)) {
      delta.ptrs_freed.push_back(pointer_to(block.address));
    }
    for (const BlockView& block : saved->checkpoint.blocks) {
      void* const pointer = pointer_to(block.address);
      delta.dataptrs_allocd.emplace_back(pointer, pointer, &CudaBlocks::delete_block,
                                         c10::Device(c10::kCUDA, device));
    }
    return delta;
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    // By name, since a pool that has been released lives on in its tensors.
    std::unordered_set<void*> live;
    for (const SegmentView& segment : bridge->figures().layout(known(device), {})) {
      if (segment.pool_name != PoolName(pool)) continue;
      for (const BlockView& block : segment.blocks) {
        if (block.state == BlockView::State::kLive) live.insert(pointer_to(block.address));
      }
    }
    return live == expected;
  }

  // ---- Figures ----

  native::DeviceStats getDeviceStats(DeviceIndex device) override {
    native::DeviceStats stats = stats_of(known(device));
#if TALLY_TORCH >= 212
    stats.num_oom_rejections = blocks_.rejections(device);
#endif
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    bridge->figures().reset_totals(known(device));
    blocks_.rejections(device) = 0;
  }

  void resetPeakStats(DeviceIndex device) override { bridge->figures().reset_peaks(known(device)); }

  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    if (*largest == 0) {
      const c10::cuda::CUDAGuard guard(device);
      std::size_t total = 0;
      C10_CUDA_CHECK(cudaMemGetInfo(largest, &total));
    }
    *largest = std::max<std::size_t>(*largest, bridge->figures().largest_idle(known(device)));
  }

#if TALLY_TORCH >= 210
  std::vector<native::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::map<std::uint64_t, SegmentView> reservations;
    for (const SegmentView& run : bridge->figures().layout(known(device), {})) {
      if (!run.paged) continue;
      const auto [entry, added] = reservations.try_emplace(run.serial, run);
      if (!added) entry->second.size += run.size;
    }
    std::vector<native::StreamSegmentSize> sizes;
    sizes.reserve(reservations.size());
    for (const auto& [serial, it] : reservations) {
      sizes.emplace_back(cuda_stream(it.stream), it.small, it.size);
    }
    return sizes;
  }
#endif

  // ---- History ----

#if TALLY_TORCH >= 211
  native::SnapshotInfo snapshot(MempoolId_t pool, bool with_entries) override {
    return take_snapshot(pool, with_entries);
  }

  void recordHistory(bool enabled, native::CreateContextFn recorder, std::size_t most_entries,
                     RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    History::Options options{enabled, recorder, most_entries, when, {}};
    for (const std::string& action : skipped) {
      options.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    blocks_.history.configure(options, clear);
  }
#else
  native::SnapshotInfo snapshot(MempoolId_t pool) override { return take_snapshot(pool, true); }

  void recordHistory(bool enabled, native::CreateContextFn recorder, std::size_t most_entries,
                     RecordContext when, bool clear) override {
    blocks_.history.configure({enabled, recorder, most_entries, when, {}}, clear);
  }
#endif

  bool isHistoryEnabled() override { return blocks_.history.enabled(); }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    if (!isHistoryEnabled()) return;
    Annotation annotation(c10::cuda::current_device(), 0);
    for (const auto& [key, value] : fields) annotation.recordUserMetadata(key, value);
    blocks_.history.annotate(std::move(annotation));
  }

  void pushCompileContext(std::string& context) override {
    ThreadNotes::mine().compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    std::vector<std::string>& contexts = ThreadNotes::mine().compile_contexts;
    if (!contexts.empty()) contexts.pop_back();
  }

#if TALLY_TORCH >= 210
  void setUserMetadata(const std::string& text) override { ThreadNotes::mine().metadata = text; }
  std::string getUserMetadata() override { return ThreadNotes::mine().metadata; }
#endif

#if TALLY_TORCH >= 212
  Context getContextForPointer(const void* pointer) override {
    const std::optional<Placement> found = bridge->figures().locate(address_of(pointer), gpu(0));
    if (!found || !found->device.is_gpu()) return nullptr;
    return blocks_.history.stack_of(found->device, found->block.address);
  }

  void attachOomRejectionObserver(native::OomRejectionObserver observer) override {
    blocks_.add_rejection_observer(std::move(observer));
  }
#endif

#if TALLY_TORCH >= 214
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* pointer, const std::string& text) override {
    const std::optional<Placement> found = bridge->figures().locate(address_of(pointer), gpu(0));
    TORCH_CHECK(found && found->device.is_gpu() && found->block.address == address_of(pointer),
                "no live allocation starts at ", pointer);
    const History::Scope scope(blocks_.history, RecordContext::ALLOC);
    blocks_.history.note(TraceEntry::ANNOTATE,
                         {.device = found->device,
                          .address = found->block.address,
                          .requested = found->block.requested,
                          .stream = static_cast<std::uintptr_t>(found->block.stream),
                          .pool = found->pool_name},
                         &text);
  }
#endif

  void attachOutOfMemoryObserver(native::OutOfMemoryObserver observer) override {
    blocks_.add_oom_observer(std::move(observer));
  }

  void attachAllocatorTraceTracker(native::AllocatorTraceTracker tracker) override {
    blocks_.history.add_tracker(tracker);
    tracked_ = true;
  }

 private:
  bool caching() const { return caching_allowed_ && enabled_.load(std::memory_order_relaxed); }

  Device known(DeviceIndex device) const {
    TORCH_CHECK(device >= 0 && device < device_count_, "Invalid device argument ", int{device},
                ": did you call init?");
    return gpu(device);
  }

  // Only a MemPool makes a pool this way. Those of graphs, and of torch.compile, are made by their
  // first scope, and keep their memory as they do under PyTorch.
  void retain_pool(DeviceIndex device, MempoolId_t pool,
                   const std::shared_ptr<SegmentSource>& source) {
    const bool is_new = getPoolUseCount(device, pool) == 0;
    bridge->pools().retain(known(device), pool, source);
    if (!is_new || source != nullptr) return;
    bridge->pools().set_option(known(device), pool, &PoolOptions::shrinks, true);
    // NCCL attaches a tracker to register the segments of pools, and it would overlook pages.
    bridge->pools().set_option(known(device), pool, &PoolOptions::segments, tracked_);
  }

  void* allocate_on(std::size_t size, CUDAStream stream, const void* address = nullptr) {
    // The default stream has the id 0 and the null handle, which saves a call.
    cudaStream_t handle = stream.id() != 0 ? stream.stream() : nullptr;
    return blocks_.allocate(size, stream.device_index(), handle, lifetime_of(stream), address);
  }

  native::SnapshotInfo take_snapshot(MempoolId_t pool, bool with_entries) {
    native::SnapshotInfo snapshot;
    for (int device = 0; device < device_count_; ++device) {
      add_to_snapshot(snapshot, blocks_.history, gpu(device), pool, with_entries);
    }
    std::sort(snapshot.segments.begin(), snapshot.segments.end(),
              [](const auto& left, const auto& right) { return left.address < right.address; });
    if (with_entries) snapshot.external_annotations = blocks_.history.annotations();
    snapshot.config_metadata = torch_settings();
    return snapshot;
  }

  CUDAAllocator* const previous_;
  CudaBlocks& blocks_ = CudaBlocks::instance();
  const bool caching_allowed_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
  std::atomic<bool> enabled_ = true;
  std::atomic<bool> tracked_ = false;
  std::atomic<int> device_count_ = 0;
};

}  // namespace

// Makes no CUDA call, so that the process can still fork.
TALLY_ENTRY const char* tally_torch_serve_cuda(Bridge* given) {
  return enter(given, [] {
    if (dynamic_cast<CudaAllocator*>(native::get()) != nullptr) return;
    TORCH_CHECK(!native::get()->initialized(),
                "CUDA is in use already. Install tallyalloc ahead of whatever starts it");
    // PyTorch parses its settings at their first use, and asserts that a `backend` among them is
    // the name of the allocator then in place.
    torch_settings();
    auto* const allocator = new CudaAllocator(native::get());
    // torch.accelerator follows the first of these, and tensors and torch.cuda the second.
    c10::SetAllocator(c10::kCUDA, allocator, 1);
    native::allocator.store(allocator);
    bridge->set_up().promise_peer_reports();
    bridge->set_up().serve_torch_streams();
    bridge->set_up().allow_timer(kGpuType);
    bridge->scopes().set_scope_relay(kScopeRelay);
  });
}

}  // namespace tally::torch
