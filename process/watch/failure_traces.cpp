#include "process/watch/failure_traces.h"

#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>
#include <utility>

#include "base/job.h"
#include "base/text.h"
#include "process/watch/board.h"
#include "process/watch/report_folder.h"
#include "traces/trace_file.h"

namespace tally {
namespace {

namespace fs = std::filesystem;
using Kind = MemoryEvent::Kind;
using Events = std::span<const EventReader::Entry>;

/// For each device, which is 2.6 MiB.
constexpr std::size_t kKeptEvents = 20'000;
/// Smaller blocks are most of a job's events and little of its memory, and an operator on one is so
/// quick that keeping its events would show. Those that are live count as having been so all along.
constexpr Bytes kLeastBlock = 64 * kKiB;

constexpr std::size_t kMostGrowing = 100;
/// Of the largest holders, and of the largest that grow.
constexpr std::size_t kMostKeepers = 5;
/// After the first few, searches for keepers take at most one part in this many of the time.
constexpr int kFreeSearches = 3;
constexpr int kSearchRarity = 20;
constexpr Nanos kSavePeriod = std::chrono::seconds(5);

std::atomic<KeeperFinder> keeper_finder = nullptr;

bool is_of_small_block(const MemoryEvent& event) {
  return event.address != 0 && event.size < kLeastBlock;
}

/// The events before a pause or a resume cannot be undone from what is live now.
Events since_last_pause(Events events) {
  const auto last = std::ranges::find_if(events | std::views::reverse, [](const auto& it) {
    return it.event.kind >= Kind::kPause && it.event.kind <= Kind::kResume;
  });
  return {last.base(), events.end()};
}

/// Takes the paused blocks out of `segments`, and gives the events of the others.
std::vector<EventReader::Entry> without_paused(Events events, std::vector<SegmentView>& segments) {
  std::set<Address> paused;
  for (SegmentView& segment : segments) {
    std::erase_if(segment.blocks, [&](const BlockView& it) {
      if (it.place == Place::kPaused && it.state == BlockView::State::kLive)
        paused.insert(it.address);
      return it.place == Place::kPaused;
    });
  }
  std::vector<EventReader::Entry> rest;
  std::ranges::copy_if(events, std::back_inserter(rest),
                       [&](const auto& it) { return !paused.contains(it.event.address); });
  return rest;
}

std::string as_pattern(const std::string& path) {
  std::string pattern;
  for (const char it : path) pattern.append(it == '%' ? 2 : 1, it);
  return pattern;
}

}  // namespace

void set_keeper_finder(KeeperFinder find) {
  keeper_finder = find;
}

FailureTraces::FailureTraces(Allocator& allocator, std::uint64_t instance,
                             const std::string& folder,
                             std::function<void(std::string_view)> on_saved)
    : allocator_(allocator),
      instance_(instance),
      folder_(fs::absolute(folder)),
      on_saved_(std::move(on_saved)),
      reader_(allocator.ledger, kKeptEvents, nullptr, kLeastBlock),
      timer_([this]() -> std::optional<Nanos> {
        const MutexLock lock(mutex_);
        if (!waiting_) return {};
        save();
        return kSavePeriod;
      }) {}

void FailureTraces::note(const Request& request, const Shortage& shortage) {
  const Device device = shortage.device;
  Failure failure{.shortage = shortage,
                  .request = {.kind = Kind::kOutOfMemory,
                              .device = device,
                              .size = shortage.request,
                              .stream = static_cast<std::uintptr_t>(
                                  request.stream != kNoStream ? request.stream : Stream::kDefault),
                              .tag = request.tag,
                              .site = request.site},
                  .pages = allocator_.device(device).views.mode().pages(),
                  .growth = allocator_.steps.growth(allocator_.devices)};
  failure.segments =
      allocator_.device(device).views.layout({}, reader_.copier_for(device, failure.recent));
  std::erase_if(failure.recent.entries, [](const auto& it) { return is_of_small_block(it.event); });
  std::erase_if(failure.growth,
                [&](const Growing& it) { return it.device != device || !it.grows(); });
  failure.keepers = find_keepers(failure);
  const MutexLock lock(mutex_);
  if (failed_) return;
  waiting_ = std::move(failure);
  std::exchange(any_noted_, true) ? timer_.wake() : save();
}

FailureTraces::Keepers FailureTraces::find_keepers(const Failure& failure) {
  const KeeperFinder find = keeper_finder;
  const auto start = std::chrono::steady_clock::now();
  {
    const MutexLock lock(mutex_);
    if (find == nullptr || failed_ || (++searches_ > kFreeSearches && start < next_search_))
      return keepers_;
  }
  Keepers keepers;
  std::vector<Holder> holders;
  const auto add = [&](const Holder& it) {
    if (keepers.try_emplace({it.tag, it.site}).second) holders.push_back(it);
  };
  for (const Holder& it : failure.shortage.holders | std::views::take(kMostKeepers)) add(it);
  for (const Growing& it : failure.growth | std::views::take(kMostKeepers)) {
    if (!it.is_outside) add(it.holder);
  }
  std::vector<Keeper> found;
  attempt([&] {
    found = find(allocator_.device(failure.shortage.device).views.sample_blocks(holders));
  });
  found.resize(holders.size());
  for (std::size_t i = 0; i < holders.size(); ++i)
    keepers[{holders[i].tag, holders[i].site}] = found[i];
  const MutexLock lock(mutex_);
  next_search_ = start + kSearchRarity * (std::chrono::steady_clock::now() - start);
  return keepers_ = keepers;
}

void FailureTraces::add_notes(const Failure& failure, HistoryWriter& writer) {
  const auto note = [&](const Note& it, Tag tag = nullptr, Site site = nullptr) {
    writer.add_note(it, {.device = failure.shortage.device, .tag = tag, .site = site});
  };
  const Role role = own_role();
  note({"process", role.pid, (failure.time.time_since_epoch() / std::chrono::microseconds(1)),
        role.host});
  if (const auto rank = job_rank())
    note({role.is_worker ? "worker" : "rank", rank, {}, job_mark()});
  for (const DeviceShares::Part& it : failure.shortage.shares.parts()) {
    if (it.neighbour != nullptr) {
      note({"neighbour", it.neighbour->pid, it.bytes, std::string(it.neighbour->name.get())});
    } else if (it.bytes > 0) {
      note({"share", {}, it.bytes, std::string(it.key)});
    }
  }
  for (const auto& [holder, keeper] : failure.keepers) {
    if (!keeper.text.empty()) note({"keeper", {}, {}, keeper.text}, holder.first, holder.second);
  }
  for (const Growing& it : failure.growth | std::views::take(kMostGrowing)) {
    const Holder& holder = it.holder;
    if (it.per_step > 0) note({"growth", {}, it.per_step}, holder.tag, holder.site);
    const auto keeper = failure.keepers.find({holder.tag, holder.site});
    const bool is_loading =
        !it.is_outside && keeper != failure.keepers.end() && keeper->second.is_model_state;
    if (!it.climb || is_loading) continue;
    const std::string kind = it.is_outside ? "outside" : it.climb->repeats ? "repeating" : "";
    note({"gain", {}, it.climb->gained, kind}, holder.tag, holder.site);
    note({"rate", {}, it.climb->per_second, kind}, holder.tag, holder.site);
  }
}

std::string FailureTraces::text_of(const Failure& failure) {
  const Device device = failure.shortage.device;
  std::string text = trace_header(failure.pages);
  HistoryWriter writer(text);
  const Events events = since_last_pause(failure.recent.entries);
  HistoryWriter::Layouts layouts{{device, failure.segments}};
  writer.add_history(without_paused(events, layouts[device]), layouts, kLeastBlock,
                     failure.recent.dropped > 0 || events.size() < failure.recent.entries.size());

  add_notes(failure, writer);
  writer.add({.kind = Kind::kLimit, .device = device, .size = failure.shortage.room});
  writer.add(failure.request);
  return text;
}

void FailureTraces::save() {
  const Failure failure = *std::exchange(waiting_, std::nullopt);
  try {
    const fs::path path = folder_ / report_name(instance_);
    fs::create_directories(folder_);
    // Others may write to the folder too. A name of our own cannot be a link of theirs, and the
    // renaming replaces a link without following it.
    std::string unfinished = folder_ / ".unfinished-XXXXXX";
    if (mkdtemp(unfinished.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), folder_.native());
    }
    const absl::Cleanup tidy = [&] { attempt([&] { fs::remove_all(unfinished); }); };
    const fs::path written = fs::path(unfinished) / path.filename();
    TraceFile file(as_pattern(written));
    file.write(text_of(failure));
    failed_ = !file.is_open();
    if (failed_) return;
    fs::rename(written, path);
    on_saved_(path_ = path);
    attempt([this] { remove_old_reports(folder_); });
  } catch (const std::exception& error) {
    failed_ = true;
    tell_user(concat("cannot save a report of the out-of-memory error: ", printable(error.what())));
  }
}

std::string FailureTraces::take_path() {
  const MutexLock lock(mutex_);
  if (waiting_) save();
  return std::exchange(path_, "");
}

}  // namespace tally
