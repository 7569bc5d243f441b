#include "adapters/torch/figures.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAAllocatorConfig.h>

#include <utility>

namespace tally::torch {
namespace {

using c10::CachingAllocator::StatArray;

std::int64_t signed_count(std::uint64_t count) {
  return static_cast<std::int64_t>(count);
}

StatArray array_of(const Gauges& gauges) {
  return {stat_of(gauges.all), stat_of(gauges.bands[0]), stat_of(gauges.bands[1])};
}

Context stack_at(const std::unordered_map<Address, Context>& stacks, Address address) {
  const auto found = stacks.find(address);
  return found != stacks.end() ? found->second : nullptr;
}

native::SegmentInfo info_of(const SegmentView& segment, Device device,
                            const History::Moment& moment) {
  native::SegmentInfo info;
  info.device = torch_index(device);
  info.address = segment.address;
  info.total_size = segment.size;
  info.stream = cuda_stream(segment.stream);
  info.is_large = !segment.small;
  info.is_expandable = segment.paged;
  info.owner_private_pool_id = segment.pool_name;
  info.context_when_allocated = stack_at(moment.segment_stacks, segment.address);
#if TALLY_TORCH >= 211
  // NCCL has every rank register a pool's segments in this order.
  info.registration_counter = static_cast<std::int32_t>(segment.serial);
#endif
  for (const BlockView& block : segment.blocks) {
    native::BlockInfo& part = info.blocks.emplace_back();
    part.size = block.size;
    part.requested_size = block.requested;
    part.allocated = block.state == BlockView::State::kLive;
    part.active = block.state != BlockView::State::kFree;
    if (!part.active) continue;
    part.context_when_allocated = stack_at(moment.block_stacks, block.address);
    info.active_size += block.size;
    info.requested_size += block.requested;
    if (part.allocated) info.allocated_size += block.size;
  }
  return info;
}

}  // namespace

Stat stat_of(const Gauge& gauge) {
  return {signed_count(gauge.current()), signed_count(gauge.peak()), signed_count(gauge.added()),
          signed_count(gauge.removed())};
}

native::DeviceStats stats_of(Device device) {
  const Statistics statistics = bridge->figures().statistics(device);
  native::DeviceStats stats;
  stats.allocation = array_of(statistics.blocks.live(Unit::kBlocks));
  stats.allocated_bytes = array_of(statistics.blocks.live(Unit::kBytes));
  stats.active = array_of(statistics.blocks.active(Unit::kBlocks));
  stats.active_bytes = array_of(statistics.blocks.active(Unit::kBytes));
  stats.requested_bytes = array_of(statistics.blocks.active(Unit::kRequested));
  stats.inactive_split = array_of(statistics.gaps);
  stats.inactive_split_bytes = array_of(statistics.gap_bytes);
  stats.segment = array_of(statistics.segments);
  stats.reserved_bytes = array_of(statistics.reserved);
#if TALLY_TORCH >= 213
  for (const auto& [name, gauges] : statistics.reserved_by_pool) {
    if (gauges.all.current() > 0) stats.reserved_bytes_by_private_pools[name] = array_of(gauges);
  }
#endif
  stats.num_alloc_retries = signed_count(statistics.retries);
  stats.num_ooms = signed_count(bridge->figures().snapshot().devices[device].out_of_memory_errors);
  stats.num_sync_all_streams = signed_count(statistics.waits);
  stats.num_device_alloc = signed_count(statistics.driver_allocations.count);
  stats.num_device_free = signed_count(statistics.driver_frees.count);
  stats.max_split_size = -1;  // as PyTorch gives "no limit"
  return stats;
}

void add_to_snapshot(native::SnapshotInfo& snapshot, History& history, Device device, PoolName pool,
                     bool with_entries) {
  History::Moment moment = history.capture(device, with_entries);
  Bytes active = 0;
  for (const SegmentView& segment : moment.segments) {
    // The segments add up to what is reserved. The Python package lists the others apart.
    if (segment.place != Place::kDevice) continue;
    if (pool != PoolName{} && pool != segment.pool_name) continue;
    active += snapshot.segments.emplace_back(info_of(segment, device, moment)).active_size;
  }
  snapshot.device_traces.push_back(std::move(moment.entries));
  history.note(TraceEntry::SNAPSHOT, {.device = device, .requested = active, .pool = pool});
}

native::AllocatorConfigInfo torch_settings() {
  using Cuda = native::CUDAAllocatorConfig;
  using Common = std::conditional_t<(TALLY_TORCH >= 210),
                                    c10::CachingAllocator::AcceleratorAllocatorConfig, Cuda>;
  native::AllocatorConfigInfo info{};
  info.garbage_collection_threshold = Common::garbage_collection_threshold();
  info.max_split_size = Common::max_split_size();
  info.last_allocator_settings = Common::last_allocator_settings();
  info.roundup_power2_divisions = Common::roundup_power2_divisions();
  info.pinned_num_register_threads = Cuda::pinned_num_register_threads();
  info.expandable_segments = Cuda::expandable_segments();
  info.release_lock_on_malloc = Cuda::release_lock_on_cudamalloc();
  info.pinned_use_host_register = Cuda::pinned_use_cuda_host_register();
  info.graph_capture_record_stream_reuse = Cuda::graph_capture_record_stream_reuse();
#if TALLY_TORCH >= 213
  info.max_round_threshold = Common::pinned_max_round_threshold();
  info.max_cached_size = Common::pinned_max_cached_size();
#endif
  return info;
}

}  // namespace tally::torch
