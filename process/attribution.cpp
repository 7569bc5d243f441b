#include "process/attribution.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <ranges>

#include "base/mutex.h"
#include "base/text.h"
#include "process/host/torch_state.h"

namespace tally {
namespace {

constexpr std::size_t kMostRegionsListed = 20;

struct Pushed {
  ScopePtr scope;
  Pushed* outer = nullptr;
};

// A plain pointer, because a thread may allocate after its objects have been destroyed.
thread_local Pushed* last_pushed = nullptr;
std::atomic<int> levels_open = 0;  // in all threads
std::atomic<std::uint64_t> scopes_ever = 0;
std::atomic<const ScopeRelay*> scope_relay = nullptr;
std::atomic<const Scope* (*)()> scope_finder = nullptr;
std::atomic<void (*)()> allocation_hook = nullptr;
std::atomic<Site (*)()> site_finder = nullptr;

struct Names {
  Mutex mutex;
  TagTree tree TALLY_GUARDED_BY(mutex);
};

// Never destroyed: blocks point into the tree during exit.
Names& names() {
  static auto* const instance = new Names;
  return *instance;
}

bool is_open(const std::shared_ptr<ScopeLevel>& level) {
  return level->open;
}

Tag tag_of_open(const Levels& levels) {
  Tag tag = nullptr;
  for (const std::shared_ptr<ScopeLevel>& it : levels) {
    if (!it->open) continue;
    Names& all = names();
    const MutexLock lock(all.mutex);
    tag = all.tree.child(tag, it->name, it->region);
  }
  return tag;
}

const Scope* current_scope() {
  const Scope* newest = last_pushed != nullptr ? last_pushed->scope.get() : nullptr;
  const auto consider = [&newest](const Scope* it) {
    if (it != nullptr && (newest == nullptr || it->serial > newest->serial)) newest = it;
  };
  if (const auto find = scope_finder.load()) consider(find());
  if (const ScopeRelay* const relay = scope_relay) consider(relay->inherited());
  return newest;
}

void push(std::string_view name, bool is_region) {
  Levels levels = current_levels();
  const std::shared_ptr<ScopeLevel> level = open_level(name, is_region);
  absl::Cleanup undo = [&level] { close_level(*level); };
  levels.push_back(level);
  last_pushed = new Pushed{make_scope(std::move(levels)), last_pushed};
  std::move(undo).Cancel();
}

}  // namespace

std::shared_ptr<ScopeLevel> open_level(std::string_view name, bool is_region) {
  if (name.empty()) {
    throw Error(Errc::kInvalidArgument, is_region ? "a region needs a name" : "a tag needs a name");
  }
  auto level = std::make_shared<ScopeLevel>();
  level->name = name;
  if (is_region) {
    Names& all = names();
    const MutexLock lock(all.mutex);
    level->region = all.tree.region(name);
  }
  ++levels_open;
  ++attribution::users;
  return level;
}

void close_level(ScopeLevel& level) {
  level.open = false;
  --levels_open;
  --attribution::users;
}

Levels current_levels() {
  Levels levels;
  if (const Scope* const scope = current_scope()) {
    std::ranges::copy_if(scope->levels, std::back_inserter(levels), is_open);
  }
  return levels;
}

ScopePtr make_scope(Levels levels) {
  std::erase_if(levels, std::not_fn(is_open));
  const Tag tag = tag_of_open(levels);
  ScopePtr scope = std::make_shared<Scope>(Scope{std::move(levels), tag, ++scopes_ever});
  if (const ScopeRelay* const relay = scope_relay) relay->publish(scope);
  return scope;
}

Tag current_tag() {
  const Scope* const scope = levels_open > 0 ? current_scope() : nullptr;
  if (scope == nullptr) return nullptr;
  // Mostly the closed levels are the innermost ones.
  Tag tag = scope->tag;
  auto outward = scope->levels.rbegin();
  for (; outward != scope->levels.rend() && !is_open(*outward); ++outward) tag = tag->parent;
  return std::all_of(outward, scope->levels.rend(), is_open) ? tag : tag_of_open(scope->levels);
}

void push_tag(std::string_view name) {
  push(name, false);
}

void push_region(std::string_view name) {
  push(name, true);
}

void pop_tag() {
  if (last_pushed == nullptr) throw Error(Errc::kInvalidArgument, "this thread has no tag open");
  const std::unique_ptr<Pushed> ended(std::exchange(last_pushed, last_pushed->outer));
  close_level(*ended->scope->levels.back());
}

Region find_region(std::string_view name) {
  Names& all = names();
  const MutexLock lock(all.mutex);
  const std::set<std::string>& regions = all.tree.regions();
  if (const auto found = regions.find(std::string(name)); found != regions.end()) return &*found;
  std::string known;
  for (const std::string& region : regions | std::views::take(kMostRegionsListed)) {
    known += concat(known.empty() ? "; there are " : ", ", quote(region));
  }
  throw Error(Errc::kInvalidArgument, "no region ", quote(name), " has been entered", known,
              regions.size() > kMostRegionsListed ? " and more" : "");
}

void set_scope_relay(const ScopeRelay& relay) {
  scope_relay = &relay;
  make_scope(current_levels());
}

void set_scope_finder(const Scope* (*find)()) {
  scope_finder = find;
}

void set_allocation_hook(void (*hook)()) {
  attribution::users += int{hook != nullptr} - int{allocation_hook.exchange(hook) != nullptr};
}

void set_site_finder(Site (*find)()) {
  attribution::users += int{find != nullptr} - int{site_finder.exchange(find) != nullptr};
}

void attribution::fill_in(Request& request) {
  if (const auto hook = allocation_hook.load(std::memory_order_acquire)) hook();
  if (const auto find = site_finder.load(std::memory_order_acquire)) request.site = find();
  Tag tag = current_tag();
  if (tag != nullptr && tag->region != nullptr && request.device.is_gpu() &&
      is_for_torch_itself(request.size)) {
    tag = nullptr;
  }
  request.tag = tag;
  request.region = tag != nullptr ? tag->region : nullptr;
}

}  // namespace tally
