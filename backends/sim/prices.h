// What a simulated driver's calls cost. docs/benchmarks.md says where each figure comes from.
#pragma once

#include <optional>

#include "backends/meter.h"

namespace tally {

class Prices {
 public:
  /// Those of an H200.
  Prices();
  /// `h200`, `a100` or `rtx4050`.
  static std::optional<Prices> of_gpu(std::string_view name);

  /// A call on pages costs this much for each handle, whatever its size.
  Nanos of(Call call) const { return calls_[static_cast<std::size_t>(call)]; }
  /// Creating a page in host memory, which has to be cleared and pinned.
  Nanos of_host_page(Bytes size) const { return of(Call::kCreate) + per_host_mib_ * (size / kMiB); }

  void set(Call call, double microseconds);
  Prices times(double factor) const;

 private:
  std::array<Nanos, kCallNames.size()> calls_{};
  Nanos per_host_mib_ = std::chrono::microseconds(124);
};

}  // namespace tally
