#include "process/watch/failure_traces.h"

#include <unistd.h>

#include <absl/cleanup/cleanup.h>
#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>
#include <utility>

#include "base/text.h"
#include "traces/history.h"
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
                  .growth = allocator_.steps.growth()};
  failure.segments =
      allocator_.device(device).views.layout({}, reader_.copier_for(device, failure.recent));
  std::erase_if(failure.recent.entries, [](const auto& it) { return is_of_small_block(it.event); });
  const MutexLock lock(mutex_);
  if (failed_) return;
  waiting_ = std::move(failure);
  std::exchange(any_noted_, true) ? timer_.wake() : save();
}

std::string FailureTraces::text_of(const Failure& failure) {
  const Device device = failure.shortage.device;
  std::string text = trace_header(failure.pages);
  HistoryWriter writer(text);
  const Events events = since_last_pause(failure.recent.entries);
  HistoryWriter::Layouts layouts{{device, failure.segments}};
  writer.add_history(without_paused(events, layouts[device]), layouts, kLeastBlock,
                     failure.recent.dropped > 0 || events.size() < failure.recent.entries.size());

  std::size_t growing = 0;
  for (const Growing& it : failure.growth) {
    if (it.device != device || it.per_step == 0 || ++growing > kMostGrowing) continue;
    writer.add_note(
        "growth",
        {.device = device, .size = it.per_step, .tag = it.holder.tag, .site = it.holder.site});
  }
  writer.add({.kind = Kind::kLimit, .device = device, .size = failure.shortage.room});
  writer.add(failure.request);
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
