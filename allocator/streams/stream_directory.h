// The streams that a framework hands out. Any of them may use a block without ever being named to
// the allocator, so they all count before memory is unmapped or changes streams.
// Thread-safe. It is called under a device lock, and calls no driver.
#pragma once

#include <vector>

#include "backends/types.h"

namespace tally {

class StreamDirectory {
 public:
  virtual ~StreamDirectory() = default;

  /// Empty until the framework has made them, which it does all at once. None is ever destroyed.
  virtual std::vector<Stream> streams_of(int device) = 0;
  /// The program has shown a created stream. One that is not the framework's is a *stranger*: it
  /// may use any block, and cannot be asked about that, as it may be destroyed at any time.
  virtual void meet(Stream stream, int device_count) = 0;
  virtual bool has_strangers() const = 0;
};

}  // namespace tally
