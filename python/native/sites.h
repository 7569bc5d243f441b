// Makes and keeps the sites that Python's blocks point to. Thread-safe.
// Lock: its own, under which nothing takes the GIL.
#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "accounting/tag.h"
#include "base/mutex.h"
#include "base/text.h"
#include "python/native/module_tree.h"

namespace tally::python {

class Sites {
 public:
  /// Never destroyed: blocks point into it during exit.
  static Sites& instance() {
    static auto* const all = new Sites;
    return *all;
  }

  /// A line outside any module. `describe` is called only if `key` is new, as finding a line's
  /// number takes longer in a longer function.
  template <typename Describe>
  Site line(std::uint64_t key, Describe describe) {
    const MutexLock lock(mutex_);
    Site& site = remembered(key);
    if (site == nullptr) site = intern(describe(), &too_many_);
    return site;
  }

  /// That line inside a module. `key` stands for both, and for version().
  Site in_module(std::uint64_t key, Site line, ModuleTree::Id module, std::string_view kind) {
    const MutexLock lock(mutex_);
    Site& site = remembered(key);
    if (site != nullptr) return site;
    if (line == &too_many_) return site = line;
    SiteNode node = *line;
    node.module = kind;
    node.path = modules_.path_of(module, true);
    const Site summed = intern(node, line);
    node.summed = summed;
    const std::string path = modules_.path_of(module, false);
    return site = std::exchange(node.path, path) != path ? intern(node, summed) : summed;
  }

  std::uint64_t version() const TALLY_NO_LOCK_ANALYSIS {
    return modules_.version.load(std::memory_order_relaxed);
  }

  void add_module(ModuleTree::Id parent, const std::string& name, ModuleTree::Id child) {
    const MutexLock lock(mutex_);
    modules_.add(parent, name, child);
  }

  void remove_module(ModuleTree::Id module) {
    const MutexLock lock(mutex_);
    modules_.remove(module);
  }

 private:
  /// Of shown() sites, and of those for single layers.
  static constexpr std::array<std::size_t, 2> kMostSites{20'000, 50'000};
  static constexpr std::size_t kMostKeys = 200'000;

  Site& remembered(std::uint64_t key) TALLY_REQUIRES(mutex_) {
    if (by_key_.size() == kMostKeys) by_key_.clear();
    return by_key_[key];
  }

  Site intern(SiteNode site, Site if_full) TALLY_REQUIRES(mutex_) {
    site.text = concat(site.file, ":", site.line, site.module.empty() ? "" : " in ", site.module,
                       site.path.empty() ? "" : concat(" (", site.path, ")"),
                       site.library.empty() ? "" : " via ", site.library);
    const std::size_t kind = site.summed != nullptr ? 1 : 0;
    std::map<std::string, SiteNode>& all = by_text_.at(kind);
    if (all.size() == kMostSites.at(kind) && !all.contains(site.text)) return if_full;
    return &all.try_emplace(std::string(site.text), site).first->second;
  }

  Mutex mutex_;
  ModuleTree modules_ TALLY_GUARDED_BY(mutex_);
  std::unordered_map<std::uint64_t, Site> by_key_ TALLY_GUARDED_BY(mutex_);
  std::array<std::map<std::string, SiteNode>, 2> by_text_ TALLY_GUARDED_BY(mutex_);
  const SiteNode too_many_{.file = "other lines", .text = "other lines"};
};

}  // namespace tally::python
