#include "traces/readers/trace_builder.h"

#include <algorithm>

#include "base/text.h"

namespace tally {
namespace {

constexpr std::size_t kMostStreams = std::size_t{1} << 16;
constexpr std::uint64_t kLatestMicrosecond = std::uint64_t{1} << 52;

}  // namespace

void TraceBuilder::set_time(std::uint64_t microseconds) {
  if (microseconds > kLatestMicrosecond) {
    place_.fail(concat("time_us is ", microseconds, ", which is over 2^52"));
  }
  if (!first_time_) first_time_ = microseconds;
  time_ = std::max<Nanos>(time_, std::chrono::microseconds(excess(microseconds, *first_time_)));
}

std::uint32_t TraceBuilder::stream(std::uint64_t handle) {
  const std::uint32_t number = streams_.try_emplace(handle, streams_.size()).first->second;
  if (number == kMostStreams) place_.fail(concat("more than ", kMostStreams, " streams"));
  return number;
}

std::uint8_t TraceBuilder::device(std::string_view name) {
  auto& devices = trace_.devices;
  const auto index = static_cast<std::size_t>(std::ranges::find(devices, name) - devices.begin());
  if (index == kMostDevices) place_.fail(concat("more than ", kMostDevices, " devices"));
  if (index == devices.size()) devices.emplace_back(name);
  return static_cast<std::uint8_t>(index);
}

void TraceBuilder::check_size(Bytes size, std::uint8_t device) const {
  if (size > kMostLive - live_[device]) {
    place_.fail(concat("a request of ", size, " bytes takes the live bytes over 2^56"));
  }
}

TraceEvent TraceBuilder::allocate(TraceEvent event) {
  check_size(event.size, event.device);
  trace_.device_peak = std::max(trace_.device_peak, live_[event.device] += event.size);
  event.block = trace_.blocks++;
  add(event);
  return event;
}

void TraceBuilder::free(const TraceEvent& allocation) {
  live_[allocation.device] -= allocation.size;
  add({.block = allocation.block, .device = allocation.device, .op = TraceEvent::Op::kFree});
}

void TraceBuilder::record_stream(const TraceEvent& allocation, std::uint32_t stream) {
  add({.block = allocation.block,
       .stream = stream,
       .device = allocation.device,
       .op = TraceEvent::Op::kRecordStream});
}

std::uint32_t TraceBuilder::create_pool(std::uint8_t device) {
  add({.pool = ++pools_, .device = device, .op = TraceEvent::Op::kPoolCreate});
  return pools_;
}

void TraceBuilder::add(TraceEvent event) {
  if (trace_.events.size() == kMostEvents) place_.fail("more than 2^28 events");
  event.time = time_;
  trace_.events.push_back(event);
}

FailedRequest& TraceBuilder::add_failure(TraceEvent request, std::optional<Bytes> device_free) {
  // A job may well ask for the impossible. Its failure says the same at any such size.
  request.size = std::min(request.size, kMostLive);
  request.time = time_;
  trace_.failures.push_back({trace_.events.size(), request, device_free,
                             trace_.recording ? trace_.recording->changes.size() : 0});
  return trace_.failures.back();
}

Trace TraceBuilder::finish() {
  if (trace_.devices.empty()) trace_.devices.emplace_back();
  return std::move(trace_);
}

}  // namespace tally
