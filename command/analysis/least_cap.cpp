#include "command/analysis/least_cap.h"

#include <algorithm>

namespace tally {

// Every device hands out memory in units of 2 MiB, so only such limits are tried. Halving finds one
// that fits where one step less does not. But a tighter limit flushes at other moments, and may fit
// where a looser one fails, so the steps below that are then tried from the bottom up.
std::optional<LeastCap> find_least_cap(const Trace& trace, const ReplayResult& ample,
                                       std::size_t scan_events,
                                       const std::function<ReplayResult(Bytes limit)>& play) {
  constexpr Bytes kUnit = 2 * kMiB;
  if (trace.device_peak == 0) return LeastCap{};

  std::vector<Bytes> limits;
  for (Bytes limit = round_up(trace.device_peak, kUnit); limit <= kLargestDevice;
       limit += std::max(kUnit, round_down(limit / 1000, kUnit))) {
    limits.push_back(limit);
  }
  const Bytes ample_peak = round_up(ample.device.peak_held, kUnit);
  const auto held = std::ranges::lower_bound(limits, ample_peak) - limits.begin();
  if (held > 0 && held < std::ssize(limits)) limits.insert(limits.begin() + held, ample_peak);
  std::optional<LeastCap> least;
  std::vector<bool> failed(limits.size());
  const auto fits = [&](std::size_t step) {
    if (failed[step]) return false;
    const ReplayResult result = play(limits[step]);
    failed[step] = result.out_of_memory.has_value();
    if (failed[step]) return false;
    const double ratio = static_cast<double>(limits[step]) / static_cast<double>(trace.device_peak);
    least = {limits[step], ratio, result.flushes};
    return true;
  };

  if (limits.empty()) return {};
  const std::size_t top = limits.size() - 1;
  std::size_t low = 0;
  std::size_t high = std::min(static_cast<std::size_t>(held), top);
  for (std::size_t stride = 16; !fits(high); stride *= 2) {
    if (high == top) return {};
    low = high + 1;
    high = std::min(high + stride, top);
  }
  const auto halve = [&] {
    while (low < high) {
      const std::size_t middle = low + (high - low) / 2;
      fits(middle) ? high = middle : low = middle + 1;
    }
  };
  halve();
  if (scan_events == 0) return least;
  std::size_t work = trace.events.size();
  for (const std::uint64_t calls : ample.device.calls) work += calls;
  const std::size_t stride = high * work / scan_events + 1;
  for (std::size_t step = 0; step < high; step += stride) {
    if (!fits(step)) continue;
    low = excess(step + 1, stride);
    high = step;
    halve();
  }
  return least;
}

}  // namespace tally
