#include "allocator/named_pools.h"

#include <algorithm>

#include "base/attempt.h"

namespace tally {
namespace {

[[noreturn]] void reject(Device device, PoolName name, std::string_view why) {
  throw Error(Errc::kInvalidArgument, "the memory pool (", name.first, ", ", name.second, ") of ",
              to_string(device), " ", why);
}

}  // namespace

NamedPools::Lease NamedPools::add_reference(const Key& key,
                                            const std::shared_ptr<SegmentSource>& source) {
  const Device device = key.first;
  const PoolName name = key.second;
  auto entry = pools_.find(key);
  if (entry == pools_.end()) {
    DevicePools& pools = allocator_.device(device).pools;
    const auto end_lease = [&pools](const PoolId* id) {
      attempt([&] { pools.release(*id); });
      delete id;
    };
    const Lease lease(new PoolId(pools.create(source, name)), end_lease);
    entry = pools_.emplace(key, Named{lease}).first;
  } else if (source != nullptr) {
    reject(device, name, "exists, and cannot be given another allocator");
  }
  ++entry->second.references;
  return entry->second.lease;
}

const NamedPools::Named& NamedPools::named(const Key& key) const {
  const auto entry = pools_.find(key);
  if (entry == pools_.end()) reject(key.first, key.second, "does not exist, or has been released");
  return entry->second;
}

void NamedPools::retain(Device device, PoolName name,
                        const std::shared_ptr<SegmentSource>& source) {
  const MutexLock lock(mutex_);
  add_reference({device, name}, source);
}

void NamedPools::release(Device device, PoolName name) {
  const Key key{device, name};
  Lease released_after_unlocking;
  const MutexLock lock(mutex_);
  released_after_unlocking = named(key).lease;
  if (--pools_[key].references == 0) pools_.erase(key);
}

int NamedPools::references(Device device, PoolName name) const {
  const MutexLock lock(mutex_);
  const auto entry = pools_.find({device, name});
  return entry != pools_.end() ? entry->second.references : 0;
}

PoolId NamedPools::id(Device device, PoolName name) const {
  const MutexLock lock(mutex_);
  return *named({device, name}).lease;
}

GraphLife NamedPools::life(Device device, PoolName name) const {
  const MutexLock lock(mutex_);
  const auto entry = pools_.find({device, name});
  return entry != pools_.end() ? GraphLife(entry->second.lease) : GraphLife();
}

NamedPools::Scopes::const_iterator NamedPools::find_scope(const Key& key,
                                                          std::thread::id owner) const {
  return std::ranges::find_if(
      *scopes_, [&](const Scope& scope) { return scope.key == key && scope.owner == owner; });
}

void NamedPools::publish(std::shared_ptr<const Scopes> scopes) {
  scopes_ = std::move(scopes);
  any_scope_ = !scopes_->empty();
}

void NamedPools::begin(Device device, PoolName name, StreamFilter filter, std::thread::id owner) {
  const Key key{device, name};
  const MutexLock lock(mutex_);
  if (owner == std::thread::id() && find_scope(key, owner) != scopes_->end()) {
    reject(device, name, "is already recording");
  }
  const auto scopes = std::make_shared<Scopes>(*scopes_);
  scopes->insert(scopes->begin(), {key, owner, std::move(filter)});
  scopes->front().pool = add_reference(key, nullptr);
  publish(scopes);
}

void NamedPools::end(Device device, PoolName name, std::thread::id owner) {
  const MutexLock lock(mutex_);
  const auto scope = find_scope({device, name}, owner);
  if (scope == scopes_->end()) reject(device, name, "is not currently recording");
  const auto scopes = std::make_shared<Scopes>(*scopes_);
  scopes->erase(scopes->begin() + (scope - scopes_->begin()));
  publish(scopes);
}

Address NamedPools::allocate_in_scope(Request request) {
  std::shared_ptr<const Scopes> scopes;
  {
    const MutexLock lock(mutex_);
    scopes = scopes_;
  }
  for (const Scope& scope : *scopes) {
    const bool applies =
        scope.key.first == request.device &&
        (scope.owner == std::thread::id() || scope.owner == std::this_thread::get_id());
    const Lease lease = applies ? scope.pool.lock() : nullptr;
    if (lease == nullptr || !scope.filter(request.stream)) continue;
    request.pool = *lease;
    return allocator_.allocate(request);
  }
  return allocator_.allocate(request);
}

}  // namespace tally
