#include "process/torch_settings.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <string>

#include "allocator/allocator.h"
#include "base/mutex.h"
#include "base/text.h"
#include "process/host/torch_conf.h"

namespace tally {
namespace {

// The lock is never held around cudaMalloc in any case.
constexpr std::array<std::string_view, 7> kHonoured{
    "max_split_size_mb",        "graph_capture_record_stream_reuse",
    "expandable_segments",      "per_process_memory_fraction",
    "throw_on_cudamalloc_oom",  "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc"};

enum class Said : std::uint8_t { kNothing, kTrue, kFalse };
std::atomic<Said> expandable = Said::kNothing;

bool first_mention(const std::string& key) {
  static auto* const mutex = new Mutex;
  static auto* const named = new std::set<std::string>;
  const MutexLock lock(*mutex);
  return named->insert(key).second;
}

void follow_expandable(Allocator& allocator, bool wanted) {
  const Said said = wanted ? Said::kTrue : Said::kFalse;
  if (expandable.exchange(said) == said) return;
  const Mode mode = allocator.configuration.settings().mode;
  if (mode == Mode::kAuto) allocator.configuration.review_modes();
  if (mode == Mode::kPages && !wanted && first_mention("expandable_segments")) {
    tell_user(
        "expandable_segments:False is ignored under mode=pages, so only tallyalloc can open a "
        "tensor that is sent to another process; mode=auto follows that setting");
  }
}

}  // namespace

void review_torch_settings(Allocator& allocator, std::optional<std::string_view> text,
                           bool pinned) {
  const TorchConf conf = text ? parse_torch_conf(*text) : torch_conf_of_environment();
  // What the program has said since counts for more than the environment.
  const std::optional<bool> wanted = expandable_segments(conf);
  if (wanted && (text || expandable == Said::kNothing)) follow_expandable(allocator, *wanted);
  static std::atomic<bool> reuse_is_set = false;
  if (const auto reuse = conf.find("graph_capture_record_stream_reuse");
      reuse != conf.end() && (!reuse_is_set.exchange(true) || text)) {
    allocator.configuration.set_reuse_in_graphs(reuse->second == "true");
  }
  // PyTorch forgets this one at each change that does not repeat it.
  if (static std::atomic<bool> is_set = false; !is_set.exchange(true) || text) {
    const auto given = conf.find("max_split_size_mb");
    const auto size =
        given != conf.end() ? parse_number<std::uint32_t>(given->second) : std::nullopt;
    allocator.configuration.set_max_split_size(size ? *size * kMiB : kUnlimited);
  }
  for (const auto& [key, value] : conf) {
    if (std::ranges::count(kHonoured, key) > 0 || (key.starts_with("pinned_") && !pinned) ||
        !first_mention(key)) {
      continue;
    }
    tell_user(concat("PyTorch's allocator setting ", printable(key),
                     " has no meaning here, and is ignored"));
  }
}

std::optional<bool> reviewed_expandable_segments() {
  const Said said = expandable;
  return said == Said::kNothing ? std::nullopt : std::optional(said == Said::kTrue);
}

}  // namespace tally
