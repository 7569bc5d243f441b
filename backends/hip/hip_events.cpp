#include "backends/hip/hip_events.h"

#include <algorithm>

#include "base/attempt.h"

namespace tally::hip {
namespace {

constexpr std::size_t kWordsInSlab = 512;

}  // namespace

Event HipEvents::create(int device) {
  const Runtime::OnDevice scope(runtime_, device);
  const MutexLock lock(mutex_);
  auto quiet = std::ranges::find_if(
      spare_, [](const Marker* it) { return it->has_reached(it->last_serial); });
  if (quiet == spare_.end()) {
    // With room for every marker, destroy() cannot fail for want of host memory.
    if (spare_.capacity() <= markers_.size()) spare_.reserve(2 * markers_.size() + 1);
    quiet = spare_.insert(spare_.end(), &markers_.emplace_back());
  }
  Marker* const marker = *quiet;
  runtime_.call(&Api::create_event, &marker->event, unsigned{hipEventDisableTiming});
  marker->awaited = 0;
  spare_.erase(quiet);
  return Event{reinterpret_cast<std::uintptr_t>(marker)};
}

void HipEvents::destroy(int device, Event event) {
  const Runtime::OnDevice scope(runtime_, device);
  runtime_.call(&Api::destroy_event, marker_of(event).event);
  std::vector<std::pair<int, std::uint64_t*>> slabs;
  {
    const MutexLock lock(mutex_);
    spare_.push_back(&marker_of(event));
    const auto quiet = [](const Marker& it) { return it.has_reached(it.last_serial); };
    if (spare_.size() < markers_.size() || !std::ranges::all_of(markers_, quiet)) return;
    spare_.clear();
    markers_.clear();
    words_left_ = 0;
    slabs.swap(slabs_);
  }
  for (const auto& it : slabs) attempt([&] { runtime_.free_pinned(it.first, it.second); });
}

std::uint64_t* HipEvents::new_word(int device) {
  const MutexLock lock(mutex_);
  if (words_left_ == 0) {
    slabs_.reserve(slabs_.size() + 1);
    void* const slab = runtime_.allocate_pinned(device, kWordsInSlab * sizeof(std::uint64_t));
    std::fill_n(slabs_.emplace_back(device, static_cast<std::uint64_t*>(slab)).second, kWordsInSlab,
                0);
    words_left_ = kWordsInSlab;
  }
  return slabs_.back().second + --words_left_;
}

void HipEvents::record(int device, Event event, Stream stream) {
  const Runtime::OnDevice scope(runtime_, device);
  Marker& marker = marker_of(event);
  const auto record_event = [&] {
    runtime_.call(&Api::record_event, marker.event, native(stream));
  };
  if (gpu::kind_of(stream) == StreamKind::kDefault) {
    record_event();
    marker.awaited = 0;
    return;
  }
  if (marker.word == nullptr) marker.word = new_word(device);
  // The write goes first, so that it has arrived when a wait for the event returns. It cannot be
  // taken back, so the record gets a second try.
  runtime_.call(&Api::write_value, native(stream), static_cast<void*>(marker.word),
                marker.last_serial + 1, 0U);
  ++marker.last_serial;
  if (!attempt(record_event)) record_event();
  marker.awaited = marker.last_serial;
}

bool HipEvents::is_done(int device, Event event) {
  const Marker& marker = marker_of(event);
  const std::uint64_t serial = marker.awaited;
  return serial != 0 ? marker.has_reached(serial)
                     : runtime_.has_ended(device, &Api::query_event, marker.event);
}

void HipEvents::wait(int device, Event event) {
  const Runtime::Relaxed scope(runtime_, device);
  const Marker& marker = marker_of(event);
  const std::uint64_t serial = marker.awaited;
  if (serial != 0 && marker.has_reached(serial)) return;
  runtime_.call(&Api::synchronize_event, marker.event);
  if (marker.has_reached(serial)) return;
  throw Error(Errc::kDriver, "a value from hipStreamWriteValue64 has not reached the host");
}

}  // namespace tally::hip
