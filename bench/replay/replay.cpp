#include "bench/replay/replay.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "accounting/text.h"
#include "allocator/allocator.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/sim/sim_backend.h"
#include "bench/replay/metered_backend.h"
#include "bench/replay/verifier.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;
using Events = std::span<const TraceEvent>;

/// The devices that a replay runs on: simulated ones, or real ones with an executor.
class Stage {
 public:
  Stage(const ReplayOptions& options, int devices) {
    if (options.backend == "sim") {
      if (options.verify) {
        throw Error(Errc::kInvalidArgument,
                    "sim has no memory to verify; use the cpu or cuda back end");
      }
      backend_ = sim_ = std::make_shared<SimBackend>(
          SimOptions{.devices = devices, .memory = options.device_memory});
      return;
    }
    const bool cpu = options.backend == "cpu";
    if (!cpu && options.backend != "cuda") {
      throw Error(Errc::kNoDevice, concat("this build has no ", quote(options.backend),
                                          " back end; it has sim, cpu and cuda"));
    }
    backend_ = real_ =
        std::make_shared<MeteredBackend>(cpu ? make_cpu_backend() : make_cuda_backend());
    executor_ = cpu ? make_cpu_executor() : make_cuda_executor();
  }

  const std::shared_ptr<Backend>& backend() const { return backend_; }
  Executor& executor() const { return *executor_; }
  Meter meter() const { return sim_ ? sim_->meter() : real_->meter(); }
  Nanos owed_time() const { return sim_ ? sim_->owed_time() : Nanos{}; }

  Device device(int number) const {
    return backend_->type() == DeviceType::kCpu ? kHost : Device{backend_->type(), number};
  }

  Stream stream(int device, std::uint32_t number) {
    if (sim_) return Stream{number};
    const auto [entry, added] = streams_.try_emplace({device, number});
    if (added && number != 0) entry->second = executor_->create_stream(device);
    return entry->second;
  }

  void set_time(Nanos time) {
    if (sim_) sim_->set_time(time);
  }

  void queue_work(int device, Stream stream) {
    if (sim_) sim_->queue_work(device, stream);
  }

  void finish_work() {
    if (sim_) sim_->finish_all();
    for (const auto& [key, stream] : streams_) executor_->synchronize(key.first, stream);
  }

 private:
  std::shared_ptr<SimBackend> sim_;
  std::shared_ptr<MeteredBackend> real_;
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::map<std::pair<int, std::uint32_t>, Stream> streams_;
};

class Player {
 public:
  Player(const Trace& trace, const ReplayOptions& options)
      : trace_(trace),
        options_(options),
        stage_(options, static_cast<int>(trace.devices.size())),
        allocator_(stage_.backend(), options.settings),
        blocks_(trace.blocks),
        result_{.trace = trace.name, .backend = options.backend} {}

  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;

  ~Player() {
    attempt([this] {
      allocator_.configure("release_threshold=off");
      for (const Block& block : blocks_) allocator_.deallocate(block.address);
    });
  }

  ReplayResult run() {
    const Events all = trace_.events;
    std::vector<std::size_t> step_ends{0};
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (all[i].op == Op::kStep) step_ends.push_back(i + 1);
    }
    const std::size_t steps = step_ends.size() - 1;
    if (steps == 0 && options_.loops > 0) {
      throw Error(Errc::kInvalidArgument,
                  concat(quote(trace_.name), " has no step marks, so it cannot be looped"));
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
      result_.pages = allocator_.mode(stage_.device(0)).pages();
      if (options_.verify) verifier_.emplace(*stage_.backend(), stage_.executor());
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
  };

  void play(Events events, Nanos delay) {
    for (const TraceEvent& event : events) {
      stage_.set_time(event.time + delay);
      play(event, event.time + delay);
      if (++played_ % 4096 == 0 && options_.progress) {
        options_.progress(static_cast<double>(played_) / static_cast<double>(all_events_));
      }
    }
  }

  void play(const TraceEvent& event, Nanos now) {
    const Device device = stage_.device(event.device);
    switch (event.op) {
      case Op::kAlloc:
        free(blocks_[event.block]);
        allocate(event, device);
        break;
      case Op::kFree:
        free(blocks_[event.block]);
        break;
      case Op::kStep:
        end_step(now);
        break;
      case Op::kRecordStream:
        if (const Block& block = blocks_[event.block]; block.live) {
          const Stream stream = stage_.stream(device.index, event.stream);
          allocator_.record_stream(block.address, stream, device.index);
          stage_.queue_work(device.index, stream);
        }
        break;
      case Op::kRelease:
        allocator_.release(device);
        break;
      case Op::kPoolCreate:
        pool(event.pool, device);
        break;
      case Op::kPoolRelease:
        if (const auto entry = pools_.extract(event.pool))
          allocator_.release_pool(device, entry.mapped());
        break;
    }
  }

  /// A repeat may use a pool that the first pass has released, and then gets a new one.
  PoolId pool(std::uint32_t number, Device device) {
    if (number == 0) return PoolId::kNone;
    PoolId& id = pools_[number];
    if (id == PoolId::kNone) id = allocator_.create_pool(device);
    return id;
  }

  // A block may be used at any time in its life, so work is queued at both ends of it.
  void allocate(const TraceEvent& event, Device device) {
    const Stream stream = stage_.stream(device.index, event.stream);
    const Address address = allocator_.allocate(
        {.size = event.size, .device = device, .stream = stream, .pool = pool(event.pool, device)});
    Block& block =
        blocks_[event.block] = {{device.index, stream, address, event.size, event.block}, true};
    stage_.queue_work(device.index, stream);
    if (verifier_) verifier_->write(block);
    ++result_.allocations;
    result_.final_live += event.size;
    result_.peak_live = std::max(result_.peak_live, result_.final_live);
  }

  void free(Block& block) {
    if (!block.live) return;
    stage_.queue_work(block.device, block.stream);
    if (verifier_) verifier_->read_back(block);
    allocator_.deallocate(std::exchange(block.address, 0), {}, stage_.device(block.device));
    block.live = false;
    ++result_.frees;
    result_.final_live -= block.size;
  }

  void end_step(Nanos now) {
    stage_.finish_work();
    if (++steps_ == all_steps_ / 2) halfway_ = {now, stage_.meter().driver_time};
    if (steps_ == all_steps_ && now > halfway_.first) {
      using Seconds = std::chrono::duration<double>;
      const double share =
          Seconds(stage_.meter().driver_time - halfway_.second) / (now - halfway_.first);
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
    const Tally tally = allocator_.ledger().snapshot().sum();
    result_.releases = tally.releases;
    result_.pages_moved = tally.pages_moved;
    result_.device = stage_.meter();
    result_.device.driver_time += stage_.owed_time();
    return result_;
  }

  const Trace& trace_;
  const ReplayOptions& options_;
  Stage stage_;
  Allocator allocator_;
  std::optional<Verifier> verifier_;
  std::vector<Block> blocks_;
  std::map<std::uint32_t, PoolId> pools_;
  ReplayResult result_;
  std::uint64_t played_ = 0;
  std::uint64_t all_events_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t all_steps_ = 0;
  std::pair<Nanos, Nanos> halfway_{};  // the trace time and the driver time
};

}  // namespace

ReplayResult replay(const Trace& trace, const ReplayOptions& options) {
  return Player(trace, options).run();
}

}  // namespace tally
