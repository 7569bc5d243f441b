// Puts work on a real device's streams, so that a replay can write to its blocks and read them
// back. The allocator never uses this. Operations throw Error.
#pragma once

#include <cstdint>

#include "backends/backend.h"

namespace tally {

class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  /// A stream that no other stream orders. It lives as long as the executor.
  virtual Stream create_stream(int device) = 0;

  /// Queues a fill of `size` bytes, a multiple of four.
  virtual void fill(int device, Stream stream, Address address, Bytes size, std::uint32_t word) = 0;

  /// Queues a copy into memory from Backend::allocate_pinned().
  virtual void copy_out(int device, Stream stream, Address from, Bytes size, Address to) = 0;

  virtual void synchronize(int device, Stream stream) = 0;
};

}  // namespace tally
