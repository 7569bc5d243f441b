#include "allocator/pool_router.h"

#include <algorithm>

#include "accounting/text.h"

namespace tally {
namespace {

using Guard = std::lock_guard<Mutex>;

[[noreturn]] void reject(Device device, PoolName name, std::string_view why) {
  throw Error(Errc::kInvalidArgument, concat("the memory pool (", name.first, ", ", name.second,
                                             ") of ", to_string(device), " ", why));
}

}  // namespace

PoolRouter::Lease PoolRouter::add_reference(const Key& key,
                                            const std::shared_ptr<SegmentSource>& source) {
  const Device device = key.first;
  const PoolName name = key.second;
  auto entry = pools_.find(key);
  if (entry == pools_.end()) {
    const auto end_lease = [&allocator = allocator_, device](const PoolId* id) {
      attempt([&] { allocator.release_pool(device, *id); });
      delete id;
    };
    const Lease lease(new PoolId(allocator_.create_pool(device, source, name)), end_lease);
    entry = pools_.emplace(key, Named{lease}).first;
  } else if (source != nullptr) {
    reject(device, name, "exists, and cannot be given another allocator");
  }
  ++entry->second.references;
  return entry->second.lease;
}

const PoolRouter::Named& PoolRouter::named(const Key& key) const {
  const auto entry = pools_.find(key);
  if (entry == pools_.end()) reject(key.first, key.second, "does not exist, or has been released");
  return entry->second;
}

void PoolRouter::retain(Device device, PoolName name,
                        const std::shared_ptr<SegmentSource>& source) {
  const Guard guard(mutex_);
  add_reference({device, name}, source);
}

void PoolRouter::release(Device device, PoolName name) {
  const Key key{device, name};
  Lease ends_unlocked;
  const Guard guard(mutex_);
  ends_unlocked = named(key).lease;
  if (--pools_[key].references == 0) pools_.erase(key);
}

int PoolRouter::references(Device device, PoolName name) const {
  const Guard guard(mutex_);
  const auto entry = pools_.find({device, name});
  return entry != pools_.end() ? entry->second.references : 0;
}

PoolId PoolRouter::id(Device device, PoolName name) const {
  const Guard guard(mutex_);
  return *named({device, name}).lease;
}

PoolRouter::Rules::const_iterator PoolRouter::find_rule(const Key& key,
                                                        std::thread::id owner) const {
  return std::ranges::find_if(
      *rules_, [&](const Rule& rule) { return rule.key == key && rule.owner == owner; });
}

void PoolRouter::publish(std::shared_ptr<const Rules> rules) {
  rules_ = std::move(rules);
  routing_ = !rules_->empty();
}

void PoolRouter::begin(Device device, PoolName name, StreamFilter filter, std::thread::id owner) {
  const Key key{device, name};
  const Guard guard(mutex_);
  if (owner == std::thread::id() && find_rule(key, owner) != rules_->end()) {
    reject(device, name, "is already recording");
  }
  const auto rules = std::make_shared<Rules>(*rules_);
  rules->insert(rules->begin(), {key, owner, std::move(filter)});
  rules->front().pool = add_reference(key, nullptr);
  publish(rules);
}

void PoolRouter::end(Device device, PoolName name, std::thread::id owner) {
  const Guard guard(mutex_);
  const auto rule = find_rule({device, name}, owner);
  if (rule == rules_->end()) reject(device, name, "is not currently recording");
  const auto rules = std::make_shared<Rules>(*rules_);
  rules->erase(rules->begin() + (rule - rules_->begin()));
  publish(rules);
}

Address PoolRouter::allocate_routed(Request request) {
  std::shared_ptr<const Rules> rules;
  {
    const Guard guard(mutex_);
    rules = rules_;
  }
  for (const Rule& rule : *rules) {
    const bool applies =
        rule.key.first == request.device &&
        (rule.owner == std::thread::id() || rule.owner == std::this_thread::get_id());
    const Lease lease = applies ? rule.pool.lock() : nullptr;
    if (lease == nullptr || !rule.filter(request.stream)) continue;
    request.pool = *lease;
    return allocator_.allocate(request);
  }
  return allocator_.allocate(request);
}

}  // namespace tally
