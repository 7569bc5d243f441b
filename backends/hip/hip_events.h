// The back end's events, which can be asked whatever has become of their stream.
//
// A hipEvent_t cannot. It keeps a bare pointer to the stream that it was recorded on, which a query
// or a wait reads: freed memory if the stream has been destroyed, and in HIP 6.2 and 6.3 the end of
// a capture that the stream has begun since. So on any stream but the default one, a record also
// has the stream write a serial number to pinned memory, and a query only reads that number.
//
// A wait does use the hipEvent_t, but only while the number has not arrived. HIP frees a destroyed
// stream only after its work has ended, so the stream is still there.
//
// Lock: its own, for the list of markers. Queries and waits take none.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "backends/hip/runtime.h"
#include "base/mutex.h"

namespace tally::hip {

class HipEvents {
 public:
  explicit HipEvents(Runtime& runtime) : runtime_(runtime) {}

  // As in Backend.
  Event create(int device);
  void destroy(int device, Event event);
  void record(int device, Event event, Stream stream);
  bool is_done(int device, Event event);
  void wait(int device, Event event);

 private:
  struct Marker {
    hipEvent_t event = nullptr;
    std::uint64_t* word = nullptr;  // in pinned memory; set at the first record that needs it
    std::uint64_t last_serial = 0;  // that a stream was told to write
    /// The serial of the latest record, or 0 if that was on the default stream.
    std::atomic<std::uint64_t> awaited = 0;

    bool has_reached(std::uint64_t serial) const {
      return serial == 0 || std::atomic_ref(*word).load(std::memory_order_acquire) >= serial;
    }
  };

  static Marker& marker_of(Event event) { return *reinterpret_cast<Marker*>(event); }
  std::uint64_t* new_word(int device);

  Runtime& runtime_;
  Mutex mutex_;
  std::deque<Marker> markers_ TALLY_GUARDED_BY(mutex_);
  std::vector<Marker*> spare_
      TALLY_GUARDED_BY(mutex_);  // destroyed, though a stream may still have to write the word
  std::vector<std::pair<int, std::uint64_t*>> slabs_
      TALLY_GUARDED_BY(mutex_);                          // of words, each with its device
  std::size_t words_left_ TALLY_GUARDED_BY(mutex_) = 0;  // in the last slab
};

}  // namespace tally::hip
