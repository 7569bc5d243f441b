#include "adapters/attribution.h"

#include "base/mutex.h"

namespace tally {
namespace {

struct OpenTags {
  Tag innermost = nullptr;
  int count = 0;
};

thread_local OpenTags open_tags;
std::atomic<const TagRelay*> tag_relay = nullptr;
std::atomic<void (*)()> allocation_hook = nullptr;

Tag child_of(Tag parent, std::string_view name) {
  // Never destroyed: blocks point into the tree during exit.
  static auto* const mutex = new Mutex;
  static auto* const tree = new TagTree;
  const MutexLock lock(*mutex);
  return tree->child(parent, name);
}

void publish(Tag tag) {
  if (const TagRelay* const relay = tag_relay) relay->publish(tag);
}

}  // namespace

void push_tag(std::string_view name) {
  if (name.empty()) throw Error(Errc::kInvalidArgument, "a tag needs a name");
  const Tag tag = child_of(current_tag(), name);
  publish(tag);
  open_tags = {tag, open_tags.count + 1};
  ++attribution::users;
}

void pop_tag() {
  if (open_tags.count == 0) throw Error(Errc::kInvalidArgument, "this thread has no tag open");
  const Tag outer = open_tags.innermost->parent;
  open_tags = {open_tags.count > 1 ? outer : nullptr, open_tags.count - 1};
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

Tag attribution::of_next_allocation() {
  if (const auto hook = allocation_hook.load(std::memory_order_acquire)) hook();
  return current_tag();
}

}  // namespace tally
