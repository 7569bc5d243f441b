// The steps that make, use and free blocks.
#include <gtest/gtest.h>

#include "tests/model/job.h"

namespace tally::test {

Bytes Job::random_size() {
  if (!calm_sizes_.empty()) return pick(calm_sizes_);
  if (chance(0.25)) return (1 + below(12)) * 2 * kMiB;
  return 1 + below(Bytes{1} << (chance(0.4) ? 6 + below(14) : 21 + below(7)));
}

void Job::allocate() {
  if (blocks_.size() >= 70) return free_any();
  const bool calm = !calm_sizes_.empty();
  const JobStream stream = capture_ && chance(0.3) ? capture_->stream
                           : calm && chance(0.8)   ? streams_.front()
                                                   : pick(streams_);
  Request request{random_size(), device_of(stream.device), stream.handle};
  if (!calm && chance(0.08)) request.alignment = Bytes{1} << below(26);
  const bool pinned = rig_->is_gpu() && stream.device == 0 && !capturing(stream) && chance(0.05);
  if (pinned) {
    request.device = kPinnedHost;
    request.size = 1 + request.size % (4 * kMiB);
    rig_->ticket(0, Stream::kDefault);  // makes device 0 the current one
  } else if (stream.device == 0 && !calm && !pools_.empty() &&
             chance(capturing(stream) ? 0.9 : 0.15)) {
    request.pool = pick(pools_);
  }
  if (announces_all_ && capturing(stream) && request.pool == PoolId::kNone) return;
  if (!promised_ && stream.handle != Stream::kDefault && chance(0.002)) promised_ = stream.id;
  if (!pinned && promised_ == stream.id) request.lifetime = Lifetime::kDurable;
  if (!calm && chance(0.05)) request.address = last_freed_;
  if (!calm && request.address == 0) request.region = random_region();
  serve(request, stream);
}

void Job::serve(const Request& request, const JobStream& stream) {
  const bool for_library = capturing(stream) && request.pool == PoolId::kNone;
  const Errc usual = Errc::kOutOfMemory;
  Address address = 0;
  if (failure_of([&] { address = concurrently([&] { return allocator().allocate(request); }); },
                 {usual, request.address != 0 ? Errc::kInvalidArgument : usual})) {
    return;
  }
  if (for_library) ++coverage_["blocks in a capture without a pool"];
  EXPECT_EQ(address % std::max(request.alignment, unit()), 0);
  if (request.lifetime == Lifetime::kDurable) {
    known_durable_ = stream.id;
    ++coverage_["blocks on a stream promised to last"];
  }
  if (request.address != 0) {
    EXPECT_EQ(address, request.address);
    ++coverage_["blocks at a chosen address"];
  }
  if (allocator_->locate(address)->block.place == Place::kOverflowed) {
    EXPECT_EQ(request.pool, PoolId::kNone);
    ++coverage_["blocks that overflowed"];
  }
  const Region region = allocator_->locate(address)->region;
  EXPECT_TRUE(request.address != 0 || request.device == kPinnedHost || region == request.region);
  adopt({.address = address,
         .size = request.size,
         .device = request.device,
         .stream = stream,
         .pool = request.pool,
         .region = region,
         .for_library = for_library});
}

void Job::adopt(Block block) {
  const JobStream& stream = block.stream;
  witness_->block_given(block.address, block.size,
                        block.device == kPinnedHost ? Witness::kNoStream : stream.id,
                        block.for_library);
  if (capturing(stream)) stop_shrinking(block.pool);
  if (block.pool != PoolId::kNone && !shrinking_.contains(block.pool)) {
    witness_->keep(static_cast<std::int64_t>(block.pool), block.address, block.size, true);
  }
  count_allocation(block.device, block.size);
  block.serial = ++last_serial_;
  if (!capturing(stream)) {
    block.pattern = static_cast<std::uint8_t>(1 + below(255));
    if (rig_->has_memory()) rig_->touch(stream.device, stream.handle, block.address, block.size);
    visit_pattern(block, stream, &Rig::fill);
  }
  blocks_.push_back(std::move(block));
}

void Job::reserve() {
  const JobStream stream = pick(streams_);
  const Request request{random_size(), device_of(stream.device), stream.handle};
  const auto call = [&] {
    allocator().device(request.device).reserve(request.size, request.stream);
  };
  const Errc usual = capturing(stream) ? Errc::kCapturing : Errc::kOutOfMemory;
  if (failure_of([&] { concurrently(call); }, {usual})) return;
  EXPECT_FALSE(capturing(stream));
  ++coverage_["reservations"];
  if (options_.threads > 1) return;
  EXPECT_GE(allocator_->device(request.device).views.largest_idle(), request.size);
  if (chance(0.3)) return;
  // Unless a limit or a release, perhaps an earlier one, takes it first, the request finds that
  // memory.
  rig_->finish_all();
  const auto tally = [&] { return allocator_->ledger.snapshot().sum(request.device); };
  const Tally before = tally();
  serve(request, stream);
  const Tally after = tally();
  if (after.returned_ever > before.returned_ever || after.releases > before.releases ||
      allocator_->configuration.settings().cache_limit != Amount{})
    return;
  EXPECT_EQ(after.reserved, before.reserved);
  EXPECT_EQ(after.pages_moved, before.pages_moved);
}

/// Writes or reads the pattern, at both ends of the block and in each of its pages.
void Job::visit_pattern(const Block& block, const JobStream& stream, decltype(&Rig::fill) kernel,
                        std::optional<Witness::StreamId> also_ordered) {
  const Bytes piece = std::min<Bytes>(block.size, 64);
  for (Bytes offset = 0; rig_->has_memory() && offset < block.size + 2 * kMiB; offset += 2 * kMiB) {
    const Address at = block.address + std::min(offset, block.size - piece);
    ((*rig_).*kernel)(stream.device, stream.handle, at, piece, *block.pattern);
  }
  if (!rig_->is_gpu()) return;
  witness_->work_queued(block.address, block.size, {stream.id, also_ordered.value_or(stream.id)},
                        rig_->ticket(stream.device, stream.handle));
}

bool Job::can_read(const Block& block, const JobStream& stream) const {
  return block.pattern && !block.paused && !capturing(stream) && !capturing(block.stream);
}

/// Out of the other threads' reach.
Job::Block Job::take_block(std::size_t index) {
  std::swap(blocks_[index], blocks_.back());
  Block block = std::move(blocks_.back());
  blocks_.pop_back();
  return block;
}

void Job::use_on_another_stream() {
  if (blocks_.empty()) return;
  Block block = take_block(below(blocks_.size()));
  const JobStream stream = pick(streams_);
  if (can_read(block, stream)) {
    order(stream, block.stream);
    visit_pattern(block, stream, &Rig::check);
    const Address inside = block.address + below(block.size);
    EXPECT_TRUE(concurrently(
        [&] { return allocator().record_stream(inside, stream.handle, stream.device); }));
    block.recorded.insert(stream.id);
  }
  blocks_.push_back(std::move(block));
}

void Job::look_up() {
  if (blocks_.empty()) return;
  Block block = take_block(below(blocks_.size()));
  const Address inside = block.address + below(block.size);
  concurrently([&] {
    const BlockView found = allocator().locate(inside).value_or(Placement{}).block;
    EXPECT_EQ(std::pair(found.address, found.requested), std::pair(block.address, block.size));
    std::ptrdiff_t listed = 0;
    for (const SegmentView& segment :
         allocator()
             .device(block.device)
             .views.layout(block.for_library ? std::nullopt : std::optional(block.pool))) {
      listed += std::ranges::count(segment.blocks, block.address, &BlockView::address);
    }
    EXPECT_EQ(listed, 1);
    const Tally tally = allocator().ledger.snapshot().sum(block.device);
    EXPECT_EQ(tally.allocated, tally.allocated_ever - tally.freed_ever);
    EXPECT_LE(tally.allocated + tally.pending, tally.reserved + tally.paused + tally.overflowed);
  });
  blocks_.push_back(std::move(block));
}

void Job::free_any() {
  if (!blocks_.empty()) free(take_block(below(blocks_.size())));
}

void Job::free(const Block& block) {
  const JobStream own = block.stream;
  const JobStream other = pick(streams_);
  const bool use_other = other.device == own.device && block.device != kPinnedHost &&
                         can_read(block, other) && chance(calm_sizes_.empty() ? 0.3 : 0.02);
  // As PyTorch programs do: a last use on a side stream with no record_stream, and a wait for
  // that stream only after the free. The fence alone keeps a third stream away.
  const bool unrecorded = use_other && block.pool == PoolId::kNone && !block.for_library &&
                          is_durable(other) && chance(0.6);
  if (can_read(block, own)) visit_pattern(block, own, &Rig::check);
  if (use_other) {
    order(other, own);
    // Only the stand-in can order two streams; elsewhere the job waits for the first.
    if (!unrecorded && !rig_->has_memory()) rig_->finish(own.device, own.handle);
    visit_pattern(block, other, &Rig::check, unrecorded ? std::optional(own.id) : std::nullopt);
  }

  witness_->block_freed(block.address);
  if (capturing(own) && !block.paused && block.pool == PoolId::kNone &&
      block.device != kPinnedHost) {
    witness_->keep(kCapture, block.address, block.size, block.for_library);
  }
  count_free(block.device, block.size);
  if (block.paused) ++coverage_["blocks freed while paused"];
  last_freed_ = block.address;

  std::optional<Stream> on;
  if (use_other && !unrecorded) on = other.handle;
  if (!on && block.device != kPinnedHost && chance(0.5)) on = own.handle;
  // The wait for a stream that may be gone is for the whole device, as is that for an import.
  if (!on && block.device != kPinnedHost && announces_all_ && chance(0.5)) on = kNoStream;
  if (unrecorded) {
    // No other thread may queue work on `own` between these two.
    allocator().deallocate(block.address, on);
    order(own, other);
    ++coverage_["unrecorded uses"];
  } else {
    concurrently([&] { allocator().deallocate(block.address, on); });
  }
}

void Job::free_wrongly() {
  const Address address = blocks_.empty() || chance(0.5) ? last_freed_ : pick(blocks_).address + 1;
  if (address == 0 || std::ranges::count(blocks_, address, &Block::address) > 0) return;
  EXPECT_EQ(failure_of([&] { allocator().deallocate(address); }, {Errc::kInvalidPointer}),
            Errc::kInvalidPointer);
}

}  // namespace tally::test
