#include "allocator/device/overflow.h"

#include <absl/cleanup/cleanup.h>

#include <utility>

#include "allocator/device/layout.h"
#include "allocator/device/out_of_memory.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

Overflow::Outcome not_used(std::string_view cause) {
  return {.why_not = concat("The overflow setting did not help: ", cause, ".")};
}

}  // namespace

void Overflow::configure(Bytes limit, bool quiet) {
  told_ |= quiet;
  const bool turned_on = host_pages_.limit() == 0 && limit > 0;
  host_pages_.set_limit(limit);
  if (turned_on && pager_.enabled() && device_.is_gpu()) {
    attempt([this]() TALLY_REQUIRES(device_lock) { find_fault(); });
  }
}

Overflow::Outcome Overflow::serve(const Miss& miss) {
  if (!miss.may_overflow) return {};
  std::string cause = find_obstacle(miss);
  if (host_pages_.limit() == 0) return {.why_not = cause.empty() ? hint(miss) : ""};
  if (cause.empty()) cause = find_fault();
  if (!cause.empty()) return not_used(cause);

  Outcome outcome = allocate(miss);
  // The host pages of freed blocks count until the streams are done with them.
  const bool some_are_leaving = heap_.has_stale_host_pages() || !heap_.pending().empty();
  if (outcome.block == nullptr && some_are_leaving &&
      !captures_.under_way(Gate::Look::kEverywhere)) {
    reclaimer_.finish_returns();
    outcome = allocate(miss);
  }
  if (outcome.block != nullptr && !std::exchange(told_, true)) {
    attempt([&]() TALLY_REQUIRES(device_lock) { tell_of_first_use(miss.size); });
  }
  return outcome;
}

std::string Overflow::find_obstacle(const Miss& miss) {
  const Pool* const pool = miss.free_list.pool;
  if (pool != nullptr && !pool->ordinary) return "the blocks of graphs and pools never overflow";
  if (pool != nullptr || (!pager_.enabled() && miss.free_list.region == nullptr)) {
    return "it needs pages, and this device uses segments";
  }
  return "";
}

std::string Overflow::find_fault() {
  if (host_pages_.trusted()) return "";
  const std::optional<DevicePass> pass = captures_.to_stop();
  return pass ? host_pages_.run_trial(*pass)
              : "host pages cannot be tried while a graph is being captured";
}

std::string Overflow::hint(const Miss& miss) {
  const DeviceUnlock asking(mutex_);
  if (device_.type != DeviceType::kCuda || miss.size > backend_.available_on_host()) return "";
  return "With the setting overflow=SIZE, such a block would go to host memory instead.";
}

Overflow::Outcome Overflow::allocate(const Miss& miss) {
  try {
    return {host_pages_.allocate(miss)};
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
    return not_used(error.what());
  }
}

void Overflow::tell_of_first_use(Bytes size) {
  tell_user(
      concat(to_string(device_), " is full, with ", format_bytes(journal_.tally().reserved),
             " reserved, so a block of ", format_bytes(size),
             " has overflowed to host memory. Kernels that use such blocks are far slower, "
             "until the blocks are freed or brought back with bring_back(). A search that relies "
             "on running out of memory, such as a batch size finder or cudnn.benchmark, will now "
             "choose too much: run it inside `with tallyalloc.flags(overflow=\"off\"):`.",
             describe_holders(holders_of(heap_))));
}

}  // namespace tally
