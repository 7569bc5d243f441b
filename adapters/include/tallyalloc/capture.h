// Private memory for a captured graph. It needs no vendor header. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/allocator.h>

#include <memory>

namespace tally {
inline namespace v1 {

/// Memory that stays at its addresses, and that no other request gets. A graph goes on using the
/// blocks that were freed during its capture, so keep the pool until its last launch has ended.
/// Graphs may share a pool if they are launched in the order of their capture, and never at once.
///
/// A handle: copies share one pool. It keeps its allocator alive.
class GraphPool {
 public:
  explicit GraphPool(Location gpu, const Allocator& allocator = Allocator::process()) {
    tally_pool* made = nullptr;
    detail::check(tally_pool_create(&made, allocator.get(), gpu.type, gpu.index));
    pool_.reset(made,
                [allocator](tally_pool* it) { detail::print_failure(tally_pool_destroy(it)); });
  }

  // There is no move, which would leave an empty handle.
  GraphPool(const GraphPool&) = default;
  GraphPool& operator=(const GraphPool&) = default;

  tally_pool* get() const noexcept { return pool_.get(); }

 private:
  std::shared_ptr<tally_pool> pool_;
};

/// Open it before the capture of `stream` begins, and close it after that has ended. Meanwhile the
/// pool serves what this thread asks of the pool's allocator on the pool's GPU, through whichever
/// adapter, and what other threads ask on `stream`.
class CaptureScope {
 public:
  CaptureScope(const GraphPool& pool, StreamRef stream) : pool_(pool) {
    detail::check(tally_pool_begin_capture(pool_.get(), stream.get()));
  }
  /// The graph would outlive such a pool.
  CaptureScope(const GraphPool&&, StreamRef) = delete;
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;
  ~CaptureScope() { detail::print_failure(tally_pool_end_capture(pool_.get())); }

 private:
  GraphPool pool_;
};

}  // namespace v1
}  // namespace tally
