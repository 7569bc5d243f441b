// Pools as a framework sees them: it names them, counts references to them, and says which requests
// go to them.
// Lock: its own, which is held around no filter and no call that may reach a user's allocator.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "allocator/allocator.h"
#include "base/mutex.h"

namespace tally {

class NamedPools {
 public:
  explicit NamedPools(Allocator& allocator) : allocator_(allocator) {}

  /// Adds a reference. The first makes the pool, on `source` if there is one.
  void retain(Device device, PoolName name, const std::shared_ptr<SegmentSource>& source = nullptr);
  void release(Device device, PoolName name);
  int references(Device device, PoolName name) const;
  /// Throws if nothing refers to such a pool.
  PoolId id(Device device, PoolName name) const;
  /// Expires with the last reference, as the graphs of the pool do. Expired if there is no such
  /// pool.
  GraphLife life(Device device, PoolName name) const;

  /// Adds a reference, and opens a *scope*: the requests that `filter` accepts go to the pool,
  /// unless a newer scope takes them. A scope with an `owner` applies to that thread only. A pool
  /// may have any number of those, and one scope for all threads.
  void begin(Device device, PoolName name, StreamFilter filter, std::thread::id owner = {});
  /// Closes the scope, and leaves the reference.
  void end(Device device, PoolName name, std::thread::id owner = {});

  /// Allocates in the pool that the open scopes choose, if any.
  Address allocate(const Request& request) {
    return any_scope_.load(std::memory_order_acquire) ? allocate_in_scope(request)
                                                      : allocator_.allocate(request);
  }

 private:
  using Key = std::pair<Device, PoolName>;
  /// The last copy releases the pool, so that it outlasts a request that is on its way there.
  using Lease = std::shared_ptr<const PoolId>;

  struct Named {
    Lease lease;
    int references = 0;
  };
  struct Scope {
    Key key;
    std::thread::id owner;
    StreamFilter filter;
    Lease::weak_type pool;
  };
  using Scopes = std::vector<Scope>;  // newest first

  Lease add_reference(const Key& key, const std::shared_ptr<SegmentSource>& source)
      TALLY_REQUIRES(mutex_);
  const Named& named(const Key& key) const TALLY_REQUIRES(mutex_);
  Scopes::const_iterator find_scope(const Key& key, std::thread::id owner) const
      TALLY_REQUIRES(mutex_);
  void publish(std::shared_ptr<const Scopes> scopes) TALLY_REQUIRES(mutex_);
  Address allocate_in_scope(Request request);

  Allocator& allocator_;
  std::atomic<bool> any_scope_ = false;
  mutable Mutex mutex_;
  std::map<Key, Named> pools_ TALLY_GUARDED_BY(mutex_);
  std::shared_ptr<const Scopes> scopes_ TALLY_GUARDED_BY(mutex_) = std::make_shared<Scopes>();
};

}  // namespace tally
