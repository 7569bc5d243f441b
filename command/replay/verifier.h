// Writes a pattern into each block of a replay, and reads it back just before the free.
//
// Both are queued on the block's own stream and looked at later, so the host does not wait at each
// free, which would hide the very races that this is meant to find. A block of up to 64 KiB is
// covered whole; a larger one at both ends and at every 2 MiB boundary, so in each of its pages.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "backends/executor.h"

namespace tally {

class Corruption : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Verifier {
 public:
  struct Block {
    int device = 0;
    Stream stream = Stream::kDefault;
    Address address = 0;
    Bytes size = 0;
    std::uint32_t number = 0;
  };

  Verifier(Backend& backend, Executor& executor);
  Verifier(const Verifier&) = delete;
  Verifier& operator=(const Verifier&) = delete;
  ~Verifier();

  void write(const Block& block);
  void read_back(const Block& block);

  /// Waits for the reads so far, and throws Corruption if one found anything but its pattern.
  void check();

  std::uint64_t blocks_read() const { return blocks_read_; }

 private:
  struct Read {
    Block block;
    Address from = 0;
    Bytes size = 0;
  };

  Backend& backend_;
  Executor& executor_;
  const Address staging_;
  Bytes staged_ = 0;
  std::vector<Read> reads_;  // side by side in the staging buffer
  std::uint64_t blocks_read_ = 0;
};

}  // namespace tally
