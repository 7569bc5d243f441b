#include "tests/stand_in/control.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <utility>

#include "tests/stand_in/shared_device.h"
#include "tests/stand_in/state.h"

namespace stand_in {

using namespace detail;

namespace {

// A bad stream or device from the test is a violation like any other, and yields a default result.
template <class Body>
auto control(std::string_view function, const Body& body) {
  const auto held = lock(function);
  try {
    return body();
  } catch (const Refusal&) {
    return decltype(body())();
  }
}

}  // namespace

void reset(const Config& config) {
  if (config.devices < 0 || !std::has_single_bit(config.granularity) ||
      config.granularity < host_page()) {
    throw std::invalid_argument("needs devices >= 0 and a granularity of 2^n host pages");
  }
  control(__func__, [&] { replace_state(config); });
}

void set_waits_block(bool block) {
  control(__func__, [&] { state().config.waits_block = block; });
  wake_blocked();
}

// Leaves out a thread that may go on but has yet to wake, so the count never lags a finish().
int blocked_threads() {
  return control(__func__, [] {
    return static_cast<int>(std::count_if(state().blocked.begin(), state().blocked.end(),
                                          [](const auto& may_go_on) { return !may_go_on(); }));
  });
}

void finish(CUstream stream) {
  control(__func__, [&] { state().timeline.finish(find_stream(stream).clock); });
}

void finish_one(CUstream stream) {
  control(__func__, [&] { state().timeline.finish_oldest(find_stream(stream).id); });
}

void finish_all() {
  control(__func__, [] { state().timeline.finish_all(); });
}

bool has_finished(CUevent event) {
  return control(__func__,
                 [&] { return state().timeline.reached(live(state().events, event).clock); });
}

void fail_call(std::string_view name, int nth, CUresult error) {
  if (nth < 1) throw std::invalid_argument("the next call is number 1");
  control(__func__, [&] {
    CallRecord& record = record_of(name);
    record.failures[record.count + static_cast<std::uint64_t>(nth)] = error;
  });
}

void decide_calls(std::function<CUresult(std::string_view)> decide) {
  control(__func__, [&] { state().decide = std::move(decide); });
}

bool in_call() {
  return call_depth > 0;
}

bool failure_armed() {
  return control(__func__, [] {
    return std::any_of(state().calls.begin(), state().calls.end(),
                       [](const auto& entry) { return !entry.second.failures.empty(); });
  });
}

void clear_failures() {
  control(__func__, [] {
    for (auto& [name, record] : state().calls) record.failures.clear();
  });
}

void poison(CUresult error) {
  control(__func__, [&] { state().sticky = error; });
  wake_blocked();
}

void shut_down() {
  control(__func__, [] { state().shut_down = true; });
  wake_blocked();
}

void before_call(std::string_view name, std::function<void()> hook) {
  control(__func__, [&] { record_of(name).hook = std::move(hook); });
}

std::uint64_t calls(std::string_view name) {
  return control(__func__, [&] { return record_of(name).count; });
}

std::uint64_t blocking_calls() {
  const auto held = lock(__func__);
  return state().blocking_calls;
}

std::uint64_t total_calls() {
  return control(__func__, [] {
    std::uint64_t total = 0;
    for (const auto& [name, record] : state().calls) total += record.count;
    return total;
  });
}

std::uint64_t legacy_stream_uses() {
  return control(__func__, [] { return state().legacy_uses; });
}

std::map<int, std::uint64_t> held_by_process(int device) {
  return control(__func__, [&] {
    std::map<int, std::uint64_t> held = held_by_others(device);
    if (device_at(device).context_id != 0) held[getpid()] = state().memory.held(device);
    return held;
  });
}

CUuuid uuid_of(int device) {
  const std::array<std::uint64_t, 2> halves{machine_id(), static_cast<std::uint64_t>(device)};
  return std::bit_cast<CUuuid>(halves);
}

std::uint64_t held_bytes(int device) {
  return control(__func__, [&] {
    device_at(device);
    return state().memory.held(device);
  });
}

std::uint64_t pinned_bytes() {
  return control(__func__, [] { return state().memory.pinned; });
}

bool ever_had_context(int device) {
  return control(__func__, [&] { return device_at(device).context != nullptr; });
}

bool is_initialised() {
  return control(__func__, [] { return state().initialised; });
}

std::optional<Physical> physical(CUdeviceptr address) {
  return control(__func__, [&]() -> std::optional<Physical> {
    const Mapping* mapping = state().memory.mapping_at(address);
    if (mapping == nullptr) return std::nullopt;
    return Physical{mapping->allocation->id, address - mapping->address};
  });
}

bool is_page(CUdeviceptr address) {
  const auto held = lock(__func__);
  const Mapping* const mapping = state().memory.mapping_at(address);
  return mapping != nullptr && mapping->allocation->kind == Kind::kVirtual;
}

bool can_access(int device, CUdeviceptr address, std::size_t bytes) {
  return control(__func__,
                 [&] { return state().memory.resolve(device, address, bytes, true).has_value(); });
}

Outstanding outstanding() {
  return control(__func__, [] {
    const Memory& memory = state().memory;
    Outstanding counts = state().abandoned;
    counts.handles = memory.handles.size();
    counts.reservations = memory.reservations.size();
    counts.events += state().events.size();
    for (const auto& [address, mapping] : memory.mappings) {
      ++(mapping.allocation->kind == Kind::kVirtual ? counts.mappings : counts.segments);
    }
    return counts;
  });
}

std::vector<std::string> take_violations() {
  return control(__func__, [] { return std::exchange(state().violations, {}); });
}

}  // namespace stand_in
