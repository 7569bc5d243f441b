// The steps that finish work, capture streams and replace them.
#include <utility>

#include "base/text.h"
#include "tests/model/job.h"

namespace tally::test {

void Job::order(const JobStream& waiter, const JobStream& stream) {
  rig_->order(waiter.device, waiter.handle, stream.device, stream.handle);
}

void Job::make_progress() {
  const JobStream stream = pick(streams_);
  if (chance(calm_sizes_.empty() ? 0.15 : 0.7)) {
    rig_->finish_all();
  } else {
    rig_->finish(stream.device, stream.handle);
  }
  witness_->forget_finished_work();
}

void Job::toggle_capture() {
  capture_ ? end_capture() : begin_capture();
}

void Job::begin_capture() {
  const JobStream stream = pick(streams_);
  if (stream.handle == Stream::kDefault) return;
  witness_->failing = false;
  capture_ = {stream, announces_all_ || chance(0.5)};
  capture_->expected = capture_->announced && is_durable(stream) && chance(0.5);
  if (capture_->expected) {
    allocator()
        .device(device_of(stream.device))
        .captures.begin(stream.handle, {}, PoolName{}, Lifetime::kDurable);
  } else if (capture_->announced) {
    allocator().device(device_of(stream.device)).captures.begin(stream.handle);
  }
  for (const PoolId pool : pools_) {
    if (capture_->announced && stream.device == 0 && !blocks_of(pool).empty()) stop_shrinking(pool);
  }
  rig_->begin_capture(stream.device, stream.handle);
  ++coverage_[capture_->announced ? "announced captures" : "unannounced captures"];
}

void Job::end_capture() {
  if (!capture_ || capture_->thread != std::this_thread::get_id()) return;
  const Capture capture = *std::exchange(capture_, std::nullopt);
  rig_->end_capture(capture.stream.device, capture.stream.handle);
  witness_->let_go(kCapture);
  const Device device = device_of(capture.stream.device);
  if (capture.expected && chance(0.5)) allocator().device(device).captures.end(PoolName{});
  if (capture.announced && !capture.expected)
    allocator().device(device).captures.end(capture.stream.handle);
}

/// Shows a stream to every cache once more, with a working driver, so that it owes no event.
/// False if one was too full for that.
bool Job::visit_stream(const JobStream& stream) {
  witness_->failing = false;
  const Bytes limit = witness_->limit.exchange(kUnlimited);
  allocator().configuration.change("limit=off");
  bool shown = true;
  for (const Device device : {device_of(0), device_of(1), kPinnedHost}) {
    const bool own = device == device_of(stream.device);
    if (!own && (!expected_.contains(device) || expected_[device].allocations == 0)) continue;
    Address probe = 0;
    if (failure_of(
            [&] {
              probe = allocator().allocate({1, device, own ? stream.handle : Stream::kDefault});
            },
            {Errc::kOutOfMemory})) {
      shown = false;
      continue;
    }
    count_allocation(device, 1);
    allocator().record_stream(probe, stream.handle, stream.device);
    allocator().deallocate(probe);
    count_free(device, 1);
  }
  allocator().configuration.change(concat("limit=", limit));
  witness_->limit = limit;
  return shown;
}

bool Job::visit_all_streams() {
  bool shown = true;
  for (const JobStream& stream : streams_) shown &= visit_stream(stream);
  return shown;
}

void Job::add_stream(int device) {
  streams_.push_back({device, rig_->create_stream(device), next_id_++});
  visit_stream(streams_.back());
}

/// Destroys a stream with its work still queued. The next one gets the same handle.
void Job::replace_stream() {
  const std::size_t index = below(streams_.size());
  const JobStream stream = streams_[index];
  if (capture_ || is_durable(stream) || promised_ == stream.id) return;
  const auto involves = [&](const Block& it) {
    return it.stream.id == stream.id || it.recorded.contains(stream.id);
  };
  for (std::size_t i = blocks_.size(); i-- > 0;) {
    if (involves(blocks_[i])) free(take_block(i));
  }
  if (!visit_stream(stream)) return;
  if (saved_ && std::ranges::any_of(saved_->blocks, involves)) saved_.reset();
  streams_.erase(streams_.begin() + static_cast<std::ptrdiff_t>(index));
  rig_->destroy_stream(stream.device, stream.handle);
  add_stream(stream.device);
  ++coverage_["streams replaced"];
}

}  // namespace tally::test
