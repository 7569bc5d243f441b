#include "process/watch/failure_traces.h"

#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <algorithm>
#include <cstdlib>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "allocator/trace_file.h"
#include "allocator/trace_lines.h"
#include "base/text.h"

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
constexpr std::size_t kMostTraces = 32;
constexpr std::size_t kMostGrowing = 10;
constexpr Nanos kSavePeriod = std::chrono::seconds(5);
constexpr std::string_view kPrefix = "out-of-memory-";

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

/// Gives the allocations of the blocks that were live before `events`, and those that are paused.
std::pair<std::map<Address, MemoryEvent>, std::set<Address>> blocks_before(
    Events events, const std::vector<SegmentView>& segments, Device device) {
  std::map<Address, MemoryEvent> live;
  std::set<Address> paused;
  for (const SegmentView& segment : segments) {
    for (const BlockView& it : segment.blocks) {
      if (it.state != BlockView::State::kLive) continue;
      // A small block's address may have been a large one's. No block has an odd one.
      const Address address = it.address + (it.size < kLeastBlock ? 1 : 0);
      if (it.place == Place::kPaused) paused.insert(address);
      live[address] = {.device = device,
                       .address = address,
                       .requested = it.requested,
                       .stream = static_cast<std::uintptr_t>(it.stream),
                       .pool = segment.pool_name,
                       .tag = it.tag,
                       .site = it.site};
    }
  }
  for (const EventReader::Entry& it : events | std::views::reverse) {
    if (it.event.kind == Kind::kAllocate) live.erase(it.event.address);
    if (it.event.kind == Kind::kFree) (live[it.event.address] = it.event).kind = Kind::kAllocate;
  }
  for (const Address address : paused) live.erase(address);
  return {std::move(live), std::move(paused)};
}

// A search that starts a process for each try must not fill the disk either.
void remove_oldest(const fs::path& folder) {
  std::error_code gone;
  std::vector<std::pair<fs::file_time_type, fs::path>> traces;
  for (const fs::directory_entry& it : fs::directory_iterator(folder)) {
    if (it.path().filename().native().starts_with(kPrefix) && it.path().extension() == ".csv") {
      traces.emplace_back(it.last_write_time(gone), it.path());
    }
  }
  std::ranges::sort(traces);
  traces.resize(excess(traces.size(), kMostTraces));
  for (auto& [time, path] : traces) {
    fs::remove(path, gone);
    fs::remove(path.replace_extension(".html"), gone);
  }
}

std::string as_pattern(const std::string& path) {
  std::string pattern;
  for (const char it : path) pattern.append(it == '%' ? 2 : 1, it);
  return pattern;
}

}  // namespace

FailureTraces::FailureTraces(Allocator& allocator, const std::string& folder,
                             std::function<void(std::string_view)> on_saved)
    : allocator_(allocator),
      folder_(fs::absolute(folder)),
      on_saved_(std::move(on_saved)),
      reader_(allocator.ledger(), kKeptEvents, nullptr, kLeastBlock),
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
                  .pages = allocator_.mode(device).pages(),
                  .growth = allocator_.growth()};
  failure.segments = allocator_.layout(device, {}, reader_.copier_for(device, failure.recent));
  std::erase_if(failure.recent.entries, [](const auto& it) { return is_of_small_block(it.event); });
  const MutexLock lock(mutex_);
  if (failed_) return;
  waiting_ = std::move(failure);
  std::exchange(any_noted_, true) ? timer_.wake() : save();
}

std::string FailureTraces::text_of(const Failure& failure) {
  const Device device = failure.shortage.device;
  std::string text = TraceLines::header(failure.pages);
  TraceLines lines;
  std::map<PoolName, PoolId> pools;
  const auto add = [&](MemoryEvent event, Nanos time, std::int32_t thread) {
    event.named = {.stream = event.stream};
    if (event.kind == Kind::kAllocate && event.pool != PoolName{}) {
      const auto [pool, is_new] = pools.try_emplace(event.pool, PoolId{pools.size() + 1});
      event.named.pool = pool->second;
      if (is_new)
        lines.add({.kind = Kind::kPoolCreate, .device = device, .named = event.named}, time, 0,
                  text);
    }
    lines.add(event, time, static_cast<std::uint64_t>(thread), text);
  };

  const Events events = since_last_pause(failure.recent.entries);
  const auto [starting, paused] = blocks_before(events, failure.segments, device);
  const Nanos start = events.empty() ? Nanos{} : events.front().time;
  for (const auto& [address, block] : starting) add(block, {}, 0);
  if (failure.recent.dropped > 0 || events.size() < failure.recent.entries.size())
    lines.add_note("begin", {.device = device}, text);
  for (const auto& [event, time, thread, note] : events) {
    // Earlier failures are left out, as it is not known how much room there was at those.
    const bool left_out = event.kind == Kind::kOutOfMemory || paused.contains(event.address);
    if (!left_out) add(event, time - start, thread);
  }
  std::size_t growing = 0;
  for (const Growing& it : failure.growth) {
    if (it.device != device || it.per_step == 0 || ++growing > kMostGrowing) continue;
    lines.add_note(
        "growth",
        {.device = device, .size = it.per_step, .tag = it.holder.tag, .site = it.holder.site},
        text);
  }
  const Nanos end = events.empty() ? Nanos{} : events.back().time - start;
  add({.kind = Kind::kLimit, .device = device, .size = failure.shortage.room}, end, 0);
  add(failure.request, end, 0);
  return text;
}

void FailureTraces::save() {
  const Failure failure = *std::exchange(waiting_, std::nullopt);
  try {
    // Processes on other machines may share the folder.
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    const fs::path path = folder_ / concat(kPrefix, trace_cell(host.data()), "-", getpid(), ".csv");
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
    attempt([this] { remove_oldest(folder_); });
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
