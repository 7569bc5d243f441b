// The devices that a replay runs on: simulated ones, or real ones with an executor.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "backends/executor.h"
#include "backends/sim/sim_backend.h"
#include "command/replay/mapping_backend.h"
#include "command/replay/timing.h"

namespace tally {

class ReplayMachine {
 public:
  /// `memory` is that of each simulated device. With `mapped`, mapping() is not null.
  ReplayMachine(const std::string& backend, int devices, Bytes memory, const Timing& timing,
                bool mapped, bool with_many_streams = false);

  /// Whether the job had so many streams that it must have been destroying them.
  const bool destroys_streams;

  const std::shared_ptr<Backend>& backend() const { return backend_; }
  int devices() const { return devices_; }
  bool simulated() const { return sim_ != nullptr; }
  MappingBackend* mapping() const { return mapping_.get(); }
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
  const int devices_;
  std::shared_ptr<SimBackend> sim_;
  std::shared_ptr<MeteredBackend> real_;
  std::shared_ptr<MappingBackend> mapping_;
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::map<std::pair<int, std::uint32_t>, Stream> streams_;
};

}  // namespace tally
