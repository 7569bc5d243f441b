// Counts for an allocator that calls a real driver itself, where the machine cannot see it.
#pragma once

#include <chrono>
#include <map>
#include <utility>

#include "backends/meter.h"

namespace tally {

class OutsideMeter {
 public:
  /// Counts and times one of the allocator's own calls.
  template <typename Operation>
  void time(Call call, Operation operation) {
    const auto start = std::chrono::steady_clock::now();
    operation();
    meter_.add(call, std::chrono::steady_clock::now() - start);
  }

  void set_held(int device, Bytes held) {
    meter_.held -= std::exchange(held_[device], held);
    meter_.hold(held);
  }

  const Meter& meter() const { return meter_; }

 private:
  Meter meter_;
  std::map<int, Bytes> held_;
};

}  // namespace tally
