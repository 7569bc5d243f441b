#include "adapters/torch_settings.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <set>
#include <string>

#include "accounting/mutex.h"
#include "accounting/text.h"
#include "allocator/torch_conf.h"

namespace tally {
namespace {

// The lock is never held around cudaMalloc in any case.
constexpr std::array<std::string_view, 4> kHonoured{
    "expandable_segments", "per_process_memory_fraction", "throw_on_cudamalloc_oom",
    "release_lock_on_cudamalloc"};

enum class Said : std::uint8_t { kNothing, kTrue, kFalse };
std::atomic<Said> expandable = Said::kNothing;

bool first_mention(const std::string& key) {
  static auto* const mutex = new Mutex;
  static auto* const named = new std::set<std::string>;
  const std::lock_guard guard(*mutex);
  return named->insert(key).second;
}

}  // namespace

void review_torch_settings(std::optional<std::string_view> text, bool pinned) {
  const TorchConf conf = text ? parse_torch_conf(*text) : torch_conf_of_environment();
  if (const std::optional<bool> wanted = expandable_segments(conf)) {
    expandable = *wanted ? Said::kTrue : Said::kFalse;
  }
  for (const auto& [key, value] : conf) {
    if (std::ranges::count(kHonoured, key) > 0 || (key.starts_with("pinned_") && !pinned) ||
        !first_mention(key)) {
      continue;
    }
    std::fputs(concat("tallyalloc: PyTorch's allocator setting ", printable(key),
                      " has no meaning here, and is ignored\n")
                   .c_str(),
               stderr);
  }
}

std::optional<bool> reviewed_expandable_segments() {
  const Said said = expandable;
  return said == Said::kNothing ? std::nullopt : std::optional(said == Said::kTrue);
}

}  // namespace tally
