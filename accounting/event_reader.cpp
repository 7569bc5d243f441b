#include "accounting/event_reader.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tally {

EventReader::EventReader(Ledger& ledger, std::size_t most_events, EventRing::Annotator annotator,
                         Bytes least_block)
    : ledger_(ledger),
      use_{std::max<std::size_t>(most_events, 1), annotator, least_block},
      most_events_(most_events),
      counts_at_start_(ledger.start_rings(use_)) {}

EventReader::~EventReader() {
  if (!end_) ledger_.stop_rings(use_);
}

EventReader::Part EventReader::read(Device device, const EventRing& ring) const {
  const auto start = counts_at_start_.find(device);
  const std::uint64_t count = ring.count() - (start != counts_at_start_.end() ? start->second : 0);
  return {ring.latest(std::min<std::uint64_t>(count, most_events_)), count};
}

void EventReader::read_into(std::map<Device, Part>& parts) const {
  ledger_.for_each_ring([&](Device device, const EventRing& ring) {
    if (!parts.contains(device)) parts[device] = read(device, ring);
  });
}

std::function<void()> EventReader::stopper_for(Device device) {
  // The ledger's own lock comes before a device's, so the account is looked up beforehand.
  return [this, device, &account = ledger_.account(device)]() TALLY_NO_LOCK_ANALYSIS {
    if (!end_) stopped_devices_.try_emplace(device, read(device, account.events));
  };
}

void EventReader::stop() {
  if (end_) return;
  read_into(stopped_devices_);
  end_ = Moment{};
  ledger_.stop_rings(use_);
}

std::vector<EventReader::Entry> EventReader::with_times(const Part& part, Moment end) const {
  const auto span = std::chrono::duration<double, std::nano>(end.time - start_.time);
  const std::uint64_t span_ticks = std::max<std::uint64_t>(excess(end.ticks, start_.ticks), 1);
  // Two cores' tick counters can differ a little. That must not reorder a device's events.
  std::uint64_t ticks = 0;
  std::vector<Entry> entries;
  entries.reserve(part.entries.size());
  for (const EventRing::Entry& it : part.entries) {
    ticks = std::clamp(excess(it.ticks, start_.ticks), ticks, span_ticks);
    const auto time = span * (static_cast<double>(ticks) / static_cast<double>(span_ticks));
    entries.push_back({it.event, std::chrono::duration_cast<Nanos>(time), it.thread, it.note});
  }
  return entries;
}

std::function<void()> EventReader::copier_for(Device device, Contents& into) const {
  return [this, device, &into, &account = ledger_.account(device)]() TALLY_NO_LOCK_ANALYSIS {
    const Part part = read(device, account.events);
    into = {with_times(part, {}), part.count - part.entries.size()};
  };
}

EventReader::Contents EventReader::contents() const {
  std::map<Device, Part> parts = stopped_devices_;
  if (!end_) read_into(parts);
  const Moment end = end_.value_or(Moment{});

  Contents contents;
  std::vector<Entry>& entries = contents.entries;
  for (const auto& [device, part] : parts) {
    const std::vector<Entry> own = with_times(part, end);
    const std::vector<Entry> others = std::exchange(entries, {});
    std::ranges::merge(others, own, std::back_inserter(entries), {}, &Entry::time, &Entry::time);
    contents.dropped += part.count;
  }
  const auto surplus = static_cast<std::ptrdiff_t>(excess(entries.size(), most_events_));
  entries.erase(entries.begin(), entries.begin() + surplus);
  contents.dropped -= entries.size();
  return contents;
}

}  // namespace tally
