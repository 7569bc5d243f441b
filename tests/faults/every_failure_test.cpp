// One job that uses most of the allocator, played again and again: with its first driver call
// failing, then its second, and so on, and likewise with each allocation on the host's heap.
#include <cstdio>
#include <cstdlib>
#include <new>

#include "allocator/checkpoint.h"
#include "allocator/named_pools.h"
#include "allocator/pausing.h"
#include "allocator/peers.h"
#include "base/attempt.h"
#include "tests/support/cuda_fixture.h"
#include "tests/support/environment.h"

namespace {

struct Fault {
  enum class Source : std::uint8_t { kDriver, kHost };

  bool strikes(Source at) {
    if (!watching || at != source) return false;
    --countdown;
    return countdown == 0 || (countdown < 0 && lasting);
  }

  Source source = Source::kDriver;
  long countdown = 0;
  bool lasting = false;   // until the allocator returns to the job
  bool watching = false;  // the allocator is running
} fault;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  if (fault.watching && !stand_in::in_call() && fault.strikes(Fault::Source::kHost)) {
    throw std::bad_alloc();
  }
  if (void* const memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

namespace tally::test {
namespace {

struct BlockCounter final : Observer {
  void observe(const MemoryEvent& event) noexcept override {
    using Kind = MemoryEvent::Kind;
    live += int{event.kind == Kind::kAllocate} - int{event.kind == Kind::kFree};
  }
  int live = 0;
};

class EveryFailure : public OnCuda {
 protected:
  struct Block {
    Address address = 0;
    Stream stream = Stream::kDefault;
    std::uint8_t value = 0;
  };

  /// Gives how many places there were to fail at.
  int fail_each_in_turn(Fault::Source source, bool lasting, bool relocates = false) {
    const int stride = from_environment<int>("TALLY_FAULT_STRIDE").value_or(1);  // for sanitizers
    for (int k = 1; !HasFailure(); k += stride) {
      SCOPED_TRACE(concat("failure number ", k));
      start("release_threshold=off", {.devices = 2, .memory = 64 * kMiB});
      stand_in::decide_calls([](std::string_view name) {
        // Nothing can be done if the driver will not restore a thread's context or capture mode.
        const bool restores = name == "cuCtxPopCurrent" || name.starts_with("cuThreadExchange");
        return !restores && fault.strikes(Fault::Source::kDriver) ? CUDA_ERROR_UNKNOWN
                                                                  : CUDA_SUCCESS;
      });
      // Nor if it takes back nothing of the page with which a device is first tried out.
      if (lasting && source == Fault::Source::kDriver) allocator->device(kCuda0).views.mode();
      if (relocates) prepare_overflow(lasting);
      fault = {source, k, lasting};
      relocates ? play_relocations() : play();
      const bool struck = fault.countdown <= 0;
      expect_everything_returns();
      if (struck) continue;
      std::printf("%d places to fail at\n", k - 1);
      return k - 1;
    }
    return 0;
  }

 private:
  /// A call that fails has changed nothing that the job can see, so the job makes it again.
  template <typename Step>
  void call(Step step) {
    const bool armed = fault.watching = fault.countdown > 0;
    const bool worked = attempt(step);
    fault.watching = false;
    const bool struck = armed && fault.countdown <= 0;
    if (struck) {
      allocator->validate();
      EXPECT_EQ(tally().reserved - pinned_reserved(), held_by_cache());
      if (!uses_host_) {
        // Less than a segment is left for the words that a move fills.
        EXPECT_EQ(pinned_reserved(), round_down(stand_in::pinned_bytes(), kMiB));
      }
    }
    if (worked) return;
    EXPECT_TRUE(struck);
    EXPECT_EQ(tally().allocations - tally().frees, live_);
    step();
  }

  Block take(const Request& request) {
    Block block{0, request.stream, ++values_};
    call([&] { block.address = named_pools_->allocate(request); });
    ++live_;
    stand_in::launch_touch(cu(block.stream), block.address, request.size);
    stand_in::launch_fill(cu(block.stream), block.address, 8, block.value);
    return block;
  }
  Block take(Bytes size, Stream stream = Stream::kDefault) { return take({size, kCuda0, stream}); }

  void give(const Block& block) {
    stand_in::launch_check(cu(block.stream), block.address, 8, block.value);
    call([&] { allocator->deallocate(block.address, block.stream); });
    --live_;
  }

  void play() {
    named_pools_.emplace(*allocator);
    side_ = new_stream();
    const Block kept = take(1000);
    BlockCounter counter;
    call([&] { allocator->devices.add_observer(counter); });
    move_pages();
    use_streams();
    call([&] { allocator->devices.remove_observer(counter); });
    use_many_nodes();
    use_a_pool();
    share();
    run_short_of_memory();
    give(kept);
    EXPECT_EQ(counter.live, 0);
    named_pools_.reset();
  }

  Bytes pinned_reserved() { return allocator->ledger.snapshot().sum(kPinnedHost).reserved; }

  // The trial of host pages takes back what it can, as that of pages does.
  void prepare_overflow(bool ahead) {
    uses_host_ = true;
    allocator->device(kCuda0).views.mode();
    if (ahead) allocator->configuration.change("overflow=32MiB");
  }

  void play_relocations() {
    static const std::string kRegion = "region";
    named_pools_.emplace(*allocator);
    side_ = stranger_ = new_stream();
    call([&] { allocator->configuration.change("overflow=32MiB,limit=16MiB"); });
    const auto in_region = [&](Bytes size, Stream stream) {
      return take({.size = size, .device = kCuda0, .stream = stream, .region = &kRegion});
    };
    const std::array blocks{in_region(5 * kMiB, side_), in_region(3 * kMiB, Stream::kDefault),
                            in_region(1000, side_)};
    const Block freed = in_region(4 * kMiB, Stream::kDefault);
    call([&] { pause(*allocator, &kRegion, true); });
    call([&] { allocator->deallocate(freed.address); });
    --live_;
    call([&] { resume(*allocator, &kRegion); });
    for (const Block& block : blocks) give(block);
    settle_debts();
    stand_in::finish_all();
    call([&] { allocator->release(); });

    const Block filler = take(16 * kMiB);
    const std::array spikes{take(6 * kMiB, side_), take(100), take(100), take(3 * kMiB)};
    give(spikes[3]);
    give(filler);
    call([&] { bring_back(*allocator); });
    for (const Block& block : std::span(spikes).first(3)) give(block);
    named_pools_.reset();
  }

  void move_pages() {
    const std::array blocks{take(4 * kMiB), take(kMiB), take(5 * kMiB), take(kMiB)};
    give(blocks[0]);
    give(blocks[2]);
    call([&] { enable_peer(*allocator, kCuda1, kCuda0); });
    give(take(10 * kMiB));
    give(blocks[1]);
    give(blocks[3]);
  }

  void use_streams() {
    const Stream durable = new_stream();
    give(take(2 * kMiB, side_));
    give(take({.size = kMiB, .device = kCuda0, .stream = durable, .lifetime = Lifetime::kDurable}));
    give(take({100, kPinnedHost, side_}));

    const Block recorded = take(kMiB);
    stand_in::finish(nullptr);
    stand_in::launch_touch(cu(side_), recorded.address, kMiB);
    call([&] { allocator->record_stream(recorded.address, side_); });
    call([&] { allocator->deallocate(recorded.address); });
    --live_;

    // Freed on a stream that the allocator has not met, whose work the next block must not meet.
    Block handed_over = take(kMiB);
    stand_in::finish(nullptr);
    handed_over.stream = stranger_ = new_stream();
    give(handed_over);
    give(take(kMiB));
  }

  /// More than one chunk of nodes, and more than the first size of the table of live blocks.
  void use_many_nodes() {
    blocks_.assign(1100, 0);
    for (Address& block : blocks_) {
      call([&] { block = allocator->allocate({1, kCuda0}); });
      ++live_;
    }
    for (const Address block : blocks_) {
      call([&] { allocator->deallocate(block); });
      --live_;
    }
  }

  void use_a_pool() {
    constexpr PoolName kName{1, 2};
    call([&] { named_pools_->begin(kCuda0, kName, [](Stream) { return true; }); });
    call([&] { allocator->device(kCuda0).captures.begin(side_); });
    const std::array blocks{take(kMiB, side_), take(100, side_)};
    call([&] { allocator->device(kCuda0).captures.end(side_); });
    call([&] { named_pools_->end(kCuda0, kName); });
    call([&] { take_checkpoint(*allocator, kCuda0, named_pools_->id(kCuda0, kName)); });
    give(blocks[0]);
    EXPECT_EQ(named_pools_->references(kCuda0, kName), 1);
    call([&] { named_pools_->release(kCuda0, kName); });
    give(blocks[1]);
    call([&] { allocator->device(kCuda0).pools.return_released({}); });
  }

  void share() {
    const Block block = take(3 * kMiB);
    Export shared;
    call([&] { shared = export_block(*allocator, block.address); });
    if (shared.segment.empty()) {
      const PageSupply supply = [&](const PageSink& it) {
        allocator->device(shared.pages.device).exports.supply(shared.pages, it);
      };
      call([&] { allocator->device(kCuda0).imports.open_pages("key", shared.pages.size, supply); });
      call([&] { allocator->device(kCuda0).imports.remove_user("key"); });
    }
    give(block);
  }

  void run_short_of_memory() {
    call([&] { allocator->release(); });
    call([&] { allocator->device(kCuda0).reserve(6 * kMiB); });
    give(take(8 * kMiB, side_));
    settle_debts();
    call([&] { allocator->configuration.change("limit=16MiB,release_threshold=12MiB"); });
    const Block last = take(12 * kMiB);
    stand_in::finish_all();
    call([&] { allocator->deallocate(last.address); });
    --live_;
    call([&] { allocator->configuration.change("release_threshold=off"); });
  }

  /// A block whose free could not be marked waits until its stream is next seen.
  void settle_debts() {
    for (const Device device : {kCuda0, kPinnedHost}) {
      for (const Stream stream : {side_, stranger_}) {
        allocator->deallocate(allocator->allocate({1, device, stream}));
      }
    }
  }

  void expect_everything_returns() {
    EXPECT_EQ(tally().allocations, tally().frees);
    settle_debts();
    stand_in::finish_all();
    allocator->release();
    EXPECT_EQ(tally().reserved, 0);
    stop();
    EXPECT_EQ(stand_in::outstanding(), stand_in::Outstanding{});
  }

  std::optional<NamedPools> named_pools_;
  Stream side_{};
  Stream stranger_{};
  std::vector<Address> blocks_;
  std::uint64_t live_ = 0;
  std::uint8_t values_ = 0;
  bool uses_host_ =
      false;  // for copies and host pages, which the ledger does not count as reserved
};

TEST_P(EveryFailure, OfOneDriverCallLosesNothing) {
  EXPECT_GT(fail_each_in_turn(Fault::Source::kDriver, false), 100);
}

TEST_P(EveryFailure, OfTheDriverUntilTheCallEndsLosesNothing) {
  EXPECT_GT(fail_each_in_turn(Fault::Source::kDriver, true), 100);
}

TEST_P(EveryFailure, OfOneHostAllocationLosesNothing) {
  EXPECT_GT(fail_each_in_turn(Fault::Source::kHost, false), 50);
}

TEST_P(EveryFailure, OfTheHostsHeapUntilTheCallEndsLosesNothing) {
  EXPECT_GT(fail_each_in_turn(Fault::Source::kHost, true), 50);
}

TALLY_IN_EACH_MODE(EveryFailure);

using EveryFailureInARelocation = EveryFailure;

TEST_P(EveryFailureInARelocation, OfTheDriverLosesNothing) {
  for (const bool lasting : {false, true}) {
    EXPECT_GT(fail_each_in_turn(Fault::Source::kDriver, lasting, true), 100);
  }
}

TEST_P(EveryFailureInARelocation, OfTheHostsHeapLosesNothing) {
  for (const bool lasting : {false, true}) {
    EXPECT_GT(fail_each_in_turn(Fault::Source::kHost, lasting, true), 50);
  }
}

TALLY_WITH_PAGES(EveryFailureInARelocation);

}  // namespace
}  // namespace tally::test
