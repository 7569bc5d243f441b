#include "allocator/allocator.h"
#include "allocator/pausing.h"
#include "command/replay/replay_allocator.h"
#include "command/replay/replay_machine.h"
#include "traces/recorder.h"

namespace tally {
namespace {

class Tallyalloc final : public ReplayAllocator {
 public:
  Tallyalloc(ReplayMachine& machine, const Settings& settings)
      : machine_(machine),
        allocator_(machine.backend(), settings, {.open_trace = open_trace, .simulated = true}),
        ceiling_(std::min(memory(machine), settings.limit.on(memory(machine)))) {
    pages_ = allocator_.device(machine.device(0)).views.mode().pages();
  }

  static Bytes memory(ReplayMachine& machine) { return machine.backend()->describe(0).memory; }

  // The ledger has no count of flushes, so they are told by their marks on the device: with memory
  // short, a request made the host wait, or gave memory back.
  Address allocate(const Block& block, PoolId pool) override {
    constexpr Bytes kLargestPurchaseAhead = 32 * kMiB;
    const Meter before = machine_.meter();
    const Address address = allocator_.allocate({.size = block.size,
                                                 .device = machine_.device(block.device),
                                                 .stream = block.stream,
                                                 .pool = pool});
    const bool tight = before.held + block.size + kLargestPurchaseAhead > ceiling_;
    if (tight && stalls(machine_.meter()) > stalls(before)) ++flushes_;
    return address;
  }

  void free(const Block& block) override {
    allocator_.deallocate(block.address, {}, machine_.device(block.device));
  }

  void record_stream(const Block& block, Stream stream) override {
    allocator_.record_stream(block.address, stream, block.device);
  }

  void release(int device) override { allocator_.release(machine_.device(device)); }
  PoolId create_pool(int device) override {
    return allocator_.device(machine_.device(device)).pools.create();
  }
  void release_pool(int device, PoolId pool) override {
    allocator_.device(machine_.device(device)).pools.release(pool);
  }

  bool may_overflow() const override { return allocator_.configuration.settings().overflow > 0; }
  void bring_back() override { tally::bring_back(allocator_); }

  Bytes occupied(const Block& block) const override { return round_up(block.size, 512); }

  Counts counts() override {
    const Tally tally = allocator_.ledger.snapshot().sum();
    return {tally.releases, tally.pages_moved, flushes_, pages_};
  }

  void wind_down() override { allocator_.configuration.change("release_threshold=off"); }

 private:
  static std::uint64_t stalls(const Meter& meter) {
    return meter.count(Call::kEventWait) + meter.count(Call::kFree) + meter.count(Call::kRelease);
  }

  ReplayMachine& machine_;
  Allocator allocator_;
  bool pages_ = false;
  const Bytes ceiling_;
  std::uint64_t flushes_ = 0;
};

}  // namespace

AllocatorFactory tallyalloc_factory(const Settings& settings) {
  return [settings](ReplayMachine& machine, Bytes limit) {
    Settings limited = settings;
    limited.durable_streams &= !machine.destroys_streams;
    if (limit != kUnlimited)
      limited.limit = {std::min(limit, settings.limit.on(Tallyalloc::memory(machine)))};
    return std::make_unique<Tallyalloc>(machine, limited);
  };
}

}  // namespace tally
