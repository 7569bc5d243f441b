#include "adapters/attribution.h"

#include "base/mutex.h"
#include "base/text.h"

namespace tally {
namespace {

struct OpenTags {
  Tag innermost = nullptr;
  int count = 0;
};

thread_local OpenTags open_tags;
std::atomic<int> tags_open = 0;  // in all threads
std::atomic<const TagRelay*> tag_relay = nullptr;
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

Region region_named(std::string_view name) {
  if (name.empty()) throw Error(Errc::kInvalidArgument, "a region needs a name");
  Names& all = names();
  const MutexLock lock(all.mutex);
  return all.tree.region(name);
}

void publish(Tag tag) {
  if (const TagRelay* const relay = tag_relay) relay->publish(tag);
}

void push(std::string_view name, Region region) {
  const Tag parent = current_tag();
  Tag tag = nullptr;
  {
    Names& all = names();
    const MutexLock lock(all.mutex);
    tag = all.tree.child(parent, name, region);
  }
  publish(tag);
  open_tags = {tag, open_tags.count + 1};
  ++tags_open;
  ++attribution::users;
}

}  // namespace

void push_tag(std::string_view name) {
  if (name.empty()) throw Error(Errc::kInvalidArgument, "a tag needs a name");
  push(name, {});
}

void push_region(std::string_view name) {
  push(name, region_named(name));
}

Region find_region(std::optional<std::string_view> name) {
  if (!name) return nullptr;
  Names& all = names();
  const MutexLock lock(all.mutex);
  std::string known;
  for (const std::string& region : all.tree.regions()) {
    if (region == *name) return &region;
    known += concat(known.empty() ? "; there are " : ", ", quote(region));
  }
  throw Error(Errc::kInvalidArgument,
              concat("no region ", quote(*name), " has been entered", known));
}

void pop_tag() {
  if (open_tags.count == 0) throw Error(Errc::kInvalidArgument, "this thread has no tag open");
  const Tag outer = open_tags.innermost->parent;
  open_tags = {open_tags.count > 1 ? outer : nullptr, open_tags.count - 1};
  --tags_open;
  --attribution::users;
  publish(outer);
}

Tag current_tag() {
  if (const Tag own = open_tags.innermost) return own;
  const TagRelay* const relay = tag_relay;
  return relay != nullptr ? relay->inherited() : nullptr;
}

void set_tag_relay(const TagRelay& relay) {
  tag_relay = &relay;
  if (open_tags.count > 0) relay.publish(open_tags.innermost);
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
  const Tag tag = request.tag = tags_open > 0 ? current_tag() : nullptr;
  request.region = tag != nullptr ? tag->region : nullptr;
}

}  // namespace tally
