// What a check works with: an allocator on the real device, and the means to write a pattern into a
// block and to read it back.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "allocator/allocator.h"
#include "backends/executor.h"
#include "backends/probe.h"

namespace tally::doctor {

std::shared_ptr<Backend> make_gpu_backend(DeviceType type);

constexpr Bytes kBlock = 16 * kMiB;
/// Work stays queued for this long, which is ample for the host to move or hand on its memory.
constexpr Nanos kBusy = std::chrono::milliseconds(60);

/// Some bytes of device memory, and the seed of the pattern that they were last given.
struct Block {
  Address address = 0;
  Bytes size = 0;
  std::uint32_t seed = 0;
};

/// A stream, and how its work is launched.
struct Queue {
  int device = 0;
  Stream stream = Stream::kDefault;
  Lifetime lifetime = Lifetime::kDurable;
  bool overlaps = false;
};

class Fixture {
 public:
  Fixture(Device device, const Settings& settings);

  Device device() const { return device_; }
  Backend& backend() const { return *backend_; }
  Probe& probe() const { return *probe_; }
  Allocator& allocator() { return allocator_; }
  Tally tally() { return allocator_.ledger.snapshot().sum(device_); }

  Queue new_queue(int device);
  Queue new_queue() { return new_queue(device_.index); }
  void synchronize(const Queue& queue) { executor_->synchronize(queue.device, queue.stream); }

  bool is_idle(const Queue& queue) const {
    return backend_->is_idle(Gate::to_ask_own(), queue.device, queue.stream);
  }

  Block allocate(const Queue& queue, Bytes size, PoolId pool = PoolId::kNone,
                 Region region = nullptr);
  void free(const Block& block) { allocator_.deallocate(block.address); }

  /// Queues a new pattern for the block.
  void fill(const Queue& queue, Block& block, Nanos delay = {});
  /// Queues a copy of the block to the host, for verify(). `what` names it in a message.
  void read(const Queue& queue, const Block& block, std::string_view what, Nanos delay = {});
  /// Waits for the reads. Throws Error unless each has found the pattern that its block then had.
  void verify();
  /// The same, but keeps the reads, for a graph that repeats them.
  void verify_and_expect_again();

 private:
  struct Read {
    Queue queue;
    Block expected;
    std::string_view what;
    Bytes offset = 0;  // in the staging memory
  };

  const Device device_;
  const std::shared_ptr<Backend> backend_;
  const std::unique_ptr<Executor> executor_;
  const std::unique_ptr<Probe> probe_;
  Allocator allocator_;
  const Address staging_;  // pinned, and kept until the process ends
  Bytes staged_ = 0;
  std::vector<Read> reads_;
  std::uint32_t fills_ = 0;
};

/// Two blocks, each followed by one that stays. Once they are freed, a request for their sum fits
/// only if their pages move.
struct Gaps {
  Gaps(Fixture& gpu, const Queue& queue) {
    for (Block* const block : {&first, &between, &second, &after}) {
      *block = gpu.allocate(queue, kBlock);
      gpu.fill(queue, *block);
    }
  }

  Block first, between, second, after;
};

}  // namespace tally::doctor
