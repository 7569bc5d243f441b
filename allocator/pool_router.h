// Pools as a framework sees them: it names them, counts references to them, and says which requests
// go to them.
// Lock: its own, which is held around no filter and no call that may reach a user's allocator.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "accounting/mutex.h"
#include "allocator/allocator.h"

namespace tally {

class PoolRouter {
 public:
  explicit PoolRouter(Allocator& allocator) : allocator_(allocator) {}

  /// Adds a reference. The first makes the pool, on `source` if there is one.
  void retain(Device device, PoolName name, const std::shared_ptr<SegmentSource>& source = nullptr);
  void release(Device device, PoolName name);
  int references(Device device, PoolName name) const;
  /// Throws if nothing refers to such a pool.
  PoolId id(Device device, PoolName name) const;

  /// Adds a reference, and routes to the pool what `filter` accepts, ahead of all older routes.
  /// A pool has one route at most, and any number that belong to a thread.
  void begin(Device device, PoolName name, StreamFilter filter, std::thread::id owner = {});
  /// Leaves the reference.
  void end(Device device, PoolName name, std::thread::id owner = {});

  /// Allocates in the pool that the routes choose, if any.
  Address allocate(const Request& request) {
    return routing_.load(std::memory_order_acquire) ? allocate_routed(request)
                                                    : allocator_.allocate(request);
  }

 private:
  using Key = std::pair<Device, PoolName>;
  /// Holds the allocator's one reference, so that a pool outlasts a request that was routed to it.
  using Lease = std::shared_ptr<const PoolId>;

  struct Named {
    Lease lease;
    int references = 0;
  };
  struct Rule {
    Key key;
    std::thread::id owner;
    StreamFilter filter;
    Lease::weak_type pool;
  };
  using Rules = std::vector<Rule>;  // newest first

  Lease add_reference(const Key& key, const std::shared_ptr<SegmentSource>& source);
  const Named& named(const Key& key) const;
  Rules::const_iterator find_rule(const Key& key, std::thread::id owner) const;
  void publish(std::shared_ptr<const Rules> rules);
  Address allocate_routed(Request request);

  Allocator& allocator_;
  std::atomic<bool> routing_ = false;
  mutable Mutex mutex_;
  std::map<Key, Named> pools_;
  std::shared_ptr<const Rules> rules_ = std::make_shared<Rules>();
};

}  // namespace tally
