#include "backends/sim/prices.h"

#include <cmath>

namespace tally {
namespace {

/// In microseconds, for the first five of Call: create, map, set access, unmap and release.
using PagePrices = std::array<double, 5>;

void set_pages(Prices& prices, const PagePrices& pages) {
  for (std::size_t i = 0; i < pages.size(); ++i) prices.set(static_cast<Call>(i), pages[i]);
}

}  // namespace

Prices::Prices() {
  set_pages(*this, {18, 2, 38, 26, 14});
  set(Call::kMalloc, 35);
  set(Call::kFree, 35);
  set(Call::kEventRecord, 0.171);
  set(Call::kEventQuery, 0.172);
  set(Call::kStreamQuery, 0.205);
  set(Call::kStreamIdentify, 0.082);
}

std::optional<Prices> Prices::of_gpu(std::string_view name) {
  Prices prices;
  if (name == "a100") {
    set_pages(prices, {193, 1.5, 36, 26, 23});
  } else if (name == "rtx4050") {
    set_pages(prices, {71, 3, 91, 37, 26});
  } else if (name != "h200") {
    return {};
  }
  return prices;
}

void Prices::set(Call call, double microseconds) {
  calls_[static_cast<std::size_t>(call)] = Nanos(std::llround(1000 * microseconds));
}

Prices Prices::times(double factor) const {
  Prices scaled = *this;
  for (Nanos& it : scaled.calls_) it = std::chrono::round<Nanos>(it * factor);
  scaled.per_host_mib_ = std::chrono::round<Nanos>(per_host_mib_ * factor);
  return scaled;
}

}  // namespace tally
