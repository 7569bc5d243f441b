#include "command/doctor/timings.h"

#include <algorithm>
#include <map>
#include <vector>

#include "backends/sim/prices.h"

namespace tally::doctor {
namespace {

constexpr int kSamples = 31;

class Stopwatch {
 public:
  template <typename Step>
  void time(Call call, Step step) {
    const Clock::time_point start = Clock::now();
    step();
    const Nanos taken = Clock::now() - start;
    samples_[call].push_back(taken);
  }

  Json medians() {
    const auto micros = [](Nanos it) { return static_cast<double>(it.count()) / 1000; };
    Json rows = Json::array();
    for (auto& [call, samples] : samples_) {
      std::ranges::sort(samples);
      rows.push_back({{"call", kCallNames.at(static_cast<std::size_t>(call))},
                      {"measured_us", micros(samples[samples.size() / 2])},
                      {"simulated_us", micros(Prices().of(call))}});
    }
    return rows;
  }

 private:
  std::map<Call, std::vector<Nanos>> samples_;
};

void time_pages(Stopwatch& watch, Backend& backend, int device) {
  const Bytes size = std::max(backend.open(device).granularity, 2 * kMiB);
  const Address base = backend.reserve(device, size);
  for (int sample = 0; sample < kSamples; ++sample) {
    PageHandle page{};
    watch.time(Call::kCreate, [&] { page = backend.create_page(device, size); });
    watch.time(Call::kMap, [&] { backend.map(device, base, size, page); });
    watch.time(Call::kSetAccess, [&] { backend.grant(device, base, size, {&device, 1}); });
    watch.time(Call::kUnmap, [&] { backend.unmap(device, base, size, page); });
    watch.time(Call::kRelease, [&] { backend.release_page(device, page); });
  }
  backend.unreserve(device, base, size);
}

}  // namespace

Json time_driver_calls(Backend& backend, int device, bool pages) {
  Stopwatch watch;
  if (pages) time_pages(watch, backend, device);
  const Event event = backend.create_event(device);
  for (int sample = 0; sample < kSamples; ++sample) {
    Address base = 0;
    watch.time(Call::kMalloc, [&] { base = backend.allocate_segment(device, 2 * kMiB); });
    const DevicePass pass = backend.demand_pass(device);
    watch.time(Call::kFree, [&] { backend.free_segment(pass, device, base); });
    watch.time(Call::kEventRecord, [&] { backend.record(device, event, Stream::kDefault); });
    backend.wait(pass, device, event);
    watch.time(Call::kEventQuery, [&] { backend.is_done(device, event); });
    watch.time(Call::kStreamQuery,
               [&] { backend.is_idle(Gate::to_ask_own(), device, Stream::kDefault); });
  }
  backend.destroy_event(device, event);
  return watch.medians();
}

}  // namespace tally::doctor
