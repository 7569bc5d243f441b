#include "command/replay/replay.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "base/attempt.h"
#include "base/text.h"
#include "command/replay/replay_machine.h"
#include "command/replay/verifier.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;
using Events = std::span<const TraceEvent>;

/// More than PyTorch has: 128 for each device, and the default one.
bool has_many_streams(const Trace& trace) {
  return std::ranges::any_of(
      trace.events, [&](const TraceEvent& it) { return it.stream > 128 * trace.devices.size(); });
}

class Player {
 public:
  Player(const Trace& trace, const ReplayOptions& options)
      : trace_(trace),
        options_(options),
        machine_(options.backend, static_cast<int>(trace.devices.size()), options.device_memory,
                 options.timing, options.survey_after.has_value(), has_many_streams(trace)),
        allocator_((options.factory ? options.factory : tallyalloc_factory(options.settings))(
            machine_, options.limit)),
        blocks_(trace.blocks) {
    result_.trace = trace.name;
    result_.backend = options.backend;
  }

  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;

  ~Player() {
    attempt([this] {
      allocator_->wind_down();
      for (const Block& block : blocks_) {
        if (block.live && block.size > 0) allocator_->free(block.plain());
      }
    });
  }

  ReplayResult run() {
    const std::size_t count = trace_.events.size();
    const Events all =
        Events(trace_.events).first(std::min(count, options_.survey_after.value_or(count)));
    std::vector<std::size_t> step_ends{0};
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (all[i].op == Op::kStep) step_ends.push_back(i + 1);
    }
    const std::size_t steps = step_ends.size() - 1;
    if (steps == 0 && options_.loops > 0) {
      throw Error(Errc::kInvalidArgument, quote(trace_.name),
                  " has no step marks, so it cannot be looped");
    }
    const std::size_t from = step_ends[steps / 2];
    const std::size_t to = step_ends.back();
    const Nanos period = steps == 0 ? Nanos{} : all[to - 1].time - all[excess(from, 1)].time;
    if (period.count() > 0 && options_.loops > Nanos::max() / 2 / period) {
      throw Error(Errc::kInvalidArgument,
                  "that many loops would take over a century of trace time");
    }
    all_steps_ = steps + std::uint64_t{options_.loops} * (steps - steps / 2);
    all_events_ = all.size() + std::uint64_t{options_.loops} * (to - from);

    try {
      if (options_.verify) verifier_.emplace(*machine_.backend(), machine_.executor());
      play(all.first(to), {});
      for (std::uint64_t loop = 1; loop <= options_.loops; ++loop) {
        play(all.subspan(from, to - from), period * loop);
      }
      play(all.subspan(to), period * options_.loops);
    } catch (const Error& error) {
      if (error.code() != Errc::kOutOfMemory) throw;
      result_.out_of_memory = error.what();
    }
    return finish();
  }

 private:
  struct Block : Verifier::Block {
    bool live = false;

    ReplayAllocator::Block plain() const { return {device, stream, address, size}; }
  };

  void play(Events events, Nanos delay) {
    for (const TraceEvent& event : events) {
      if (may_overflow_ && meter().on_host > 0) time_on_host_ += event.time + delay - now_;
      now_ = event.time + delay;
      machine_.set_time(now_);
      play(event);
      const std::uint64_t played = ++result_.played;
      if (options_.watch) result_.history.note(played, result_.final_live, meter().held);
      if (played % 4096 == 0 && options_.progress) {
        options_.progress(static_cast<double>(played) / static_cast<double>(all_events_));
      }
    }
  }

  void play(const TraceEvent& event) {
    const int device = machine_.device(event.device).index;
    switch (event.op) {
      case Op::kAlloc:
        free(blocks_[event.block]);
        allocate(event, device);
        break;
      case Op::kFree:
        free(blocks_[event.block]);
        break;
      case Op::kStep:
        end_step(now_);
        break;
      case Op::kRecordStream:
        if (const Block& block = blocks_[event.block]; block.live && block.size > 0) {
          const Stream stream = machine_.stream(device, event.stream);
          allocator_->record_stream(block.plain(), stream);
          machine_.queue_work(device, stream);
        }
        break;
      case Op::kRelease:
        allocator_->release(device);
        break;
      case Op::kBringBack:
        allocator_->bring_back();
        break;
      case Op::kPoolCreate:
        pool(event.pool, device);
        break;
      case Op::kPoolRelease:
        if (const auto entry = pools_.extract(event.pool))
          allocator_->release_pool(device, entry.mapped());
        break;
    }
  }

  /// A repeat may use a pool that the first pass has released, and then gets a new one.
  PoolId pool(std::uint32_t number, int device) {
    if (number == 0) return PoolId::kNone;
    PoolId& id = pools_[number];
    if (id == PoolId::kNone) id = allocator_->create_pool(device);
    return id;
  }

  // A block may be used at any time in its life, so work is queued at both ends of it.
  void allocate(const TraceEvent& event, int device) {
    const Stream stream = machine_.stream(device, event.stream);
    const PoolId id = pool(event.pool, device);
    if (MappingBackend* const mapping = machine_.mapping()) {
      mapping->set_buyer(event.stream, id == PoolId::kNone ? 0 : event.pool);
    }
    const Address address =
        event.size == 0 ? 0 : allocator_->allocate({device, stream, 0, event.size}, id);
    Block& block =
        blocks_[event.block] = {{device, stream, address, event.size, event.block}, true};
    machine_.queue_work(device, stream);
    if (verifier_) verifier_->write(block);
    ++result_.allocations;
    result_.final_live += event.size;
    result_.peak_live = std::max(result_.peak_live, result_.final_live);
  }

  void free(Block& block) {
    if (!block.live) return;
    machine_.queue_work(block.device, block.stream);
    if (verifier_) verifier_->read_back(block);
    if (block.size > 0) allocator_->free(block.plain());
    block.live = false;
    ++result_.frees;
    result_.final_live -= block.size;
  }

  void end_step(Nanos now) {
    machine_.finish_work();
    if (++steps_ == all_steps_ / 2) halfway_ = {now, meter().driver_time};
    if (steps_ == all_steps_ && now > halfway_.first) {
      using Seconds = std::chrono::duration<double>;
      const double share = Seconds(meter().driver_time - halfway_.second) / (now - halfway_.first);
      result_.late_driver_share = std::min(share, 1.0);
    }
  }

  ReplayResult finish() {
    if (verifier_) {
      for (const Block& block : blocks_) {
        if (block.live) verifier_->read_back(block);
      }
      verifier_->check();
      result_.verified_blocks = verifier_->blocks_read();
    }
    static_cast<Counts&>(result_) = allocator_->counts();
    result_.device = meter();
    result_.device.driver_time += machine_.owed_time();
    if (now_ > Nanos{})
      result_.host_time_share = std::chrono::duration<double>(time_on_host_) / now_;
    if (options_.survey_after) survey();
    return std::move(result_);
  }

  Meter meter() const {
    Meter meter = machine_.meter();
    allocator_->amend(meter);
    return meter;
  }

  void survey() {
    const auto place = [this](const TraceEvent& allocation) {
      const Block& block = blocks_[allocation.block];
      return std::pair(block.address, block.live && block.size > 0
                                          ? allocator_->occupied(block.plain())
                                          : block.size);
    };
    const FailedRequest* const failure = trace_.last_failure();
    const TraceEvent* failed =
        failure && failure->before == result_.played ? &failure->request : nullptr;
    if (result_.out_of_memory) failed = &trace_.events[result_.played];
    result_.layout = describe_layout({trace_, result_.played, machine_.mapping()->holdings(),
                                      result_.device.held, place, allocator_->sharing(), failed,
                                      options_.timing.lag});
  }

  const Trace& trace_;
  const ReplayOptions& options_;
  ReplayMachine machine_;
  const std::unique_ptr<ReplayAllocator> allocator_;
  const bool may_overflow_ = allocator_->may_overflow();
  Nanos now_{};
  Nanos time_on_host_{};
  std::optional<Verifier> verifier_;
  std::vector<Block> blocks_;
  std::map<std::uint32_t, PoolId> pools_;
  ReplayResult result_;
  std::uint64_t all_events_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t all_steps_ = 0;
  std::pair<Nanos, Nanos> halfway_{};  // the trace time and the driver time
};

}  // namespace

ReplayResult replay(const Trace& trace, const ReplayOptions& options) {
  if (options.verify && options.backend == "sim") {
    throw Error(Errc::kInvalidArgument,
                "sim has no memory to verify; use the cpu, cuda or hip back end");
  }
  return Player(trace, options).run();
}

}  // namespace tally
