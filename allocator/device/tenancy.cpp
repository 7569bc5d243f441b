#include "allocator/device/tenancy.h"

#include <algorithm>

#include "base/attempt.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kPatienceWithNeighbours = 1s;
/// Glances take at most one part in this many of the time.
constexpr int kGlanceRarity = 500;
/// Libraries load their kernels at the first use, in a few steps.
constexpr std::uint64_t kLeastOutsideRises = 8;

/// What is outside grows by the clock, also while the job makes no calls.
Staircase::Moment moment_at(Nanos now) {
  return {static_cast<std::uint64_t>(now / 1us), now};
}

}  // namespace

bool Tenancy::watches() const {
  const DeviceDriver& driver = memory_.driver;
  return driver.device.is_gpu() &&
         (gives() || memory_.tuning.finds_leaks || driver.info.integrated);
}

std::optional<Bytes> Tenancy::look() {
  DeviceDriver& driver = memory_.driver;
  const Bytes reserved = memory_.tally().reserved;
  const bool was_calm = driver.in_flight() == 0;
  const Nanos start = driver.backend.stopwatch();
  std::optional<Bytes> free;
  driver.transact([&] {
    attempt([&] {
      if (driver.index) driver.backend.check_context(*driver.index);
      free = driver.free_memory();
    });
  });
  const Nanos now = driver.backend.now();
  // One call that was held up must not end the glances.
  next_glance_ =
      now + std::clamp<Nanos>(kGlanceRarity * (driver.backend.stopwatch() - start), 1ms, 250ms);
  // The figure cannot be divided if another thread was taking memory meanwhile.
  if (free && was_calm && driver.in_flight() == 0 && memory_.tally().reserved == reserved) {
    memory_.headroom.available = reserved + *free;
    note_outside(excess(driver.capacity, reserved + *free), now);
  }
  return free;
}

void Tenancy::note_outside(Bytes outside, Nanos now) {
  const Bytes before = outside_.bytes();
  if (outside < before) outside_.remove(before - outside);
  if (outside <= before) return;
  attempt([&]() TALLY_REQUIRES(device_lock) { outside_.add(outside - before, moment_at(now)); });
  // The host's memory changes all the time.
  if (before > 0 && (!memory_.driver.info.integrated || lacking() > 0)) pressed_until_ = now + 1s;
}

void Tenancy::glance() {
  if (!watches()) return;
  if (memory_.driver.info.integrated || memory_.driver.backend.now() >= next_glance_) look();
}

bool Tenancy::is_pressed() const {
  return memory_.driver.backend.now() < pressed_until_;
}

std::optional<Climb> Tenancy::climb() const {
  return outside_.climb(moment_at(memory_.driver.backend.now()), kLeastOutsideRises);
}

Bytes Tenancy::lacking() const {
  const Headroom& headroom = memory_.headroom;
  const Bytes reserved = memory_.tally().reserved;
  const Bytes most = excess(asked_for + headroom.wanted, excess(headroom.available, reserved));
  if (most == 0 || !gives()) return 0;
  return asked_for > 0 ? most : headroom.lacking(reserved, memory_.driver.backend.now());
}

// Idle bytes beside a live block cannot go, and finding the others takes a walk of the heap.
Bytes Tenancy::gives_above() const {
  return lacking() > memory_.headroom.promised ? stuck_ + stuck_ / 16 + memory_.granule - 1
                                               : kUnlimited;
}

void Tenancy::give_way(Bytes least) {
  if (!reclaimer_.any_leaving()) memory_.headroom.promised = 0;
  const Tally& tally = memory_.tally();
  const Bytes idle = excess(tally.reserved, tally.on_device());
  stuck_ = std::min(stuck_, idle);
  if (idle <= gives_above() || !memory_.driver.mapping.try_lock()) return;
  const MappingLock mapping(memory_.driver.mapping, std::adopt_lock);
  stuck_ = idle;
  if (streams_.captures.any_found()) return;

  const Bytes keep = std::max(excess(tally.reserved, lacking()), least);
  if (reclaimer_.staying() > keep)
    memory_.headroom.promised += reclaimer_.start_return({keep, true});
  stuck_ = reclaimer_.staying() > keep ? excess(reclaimer_.staying(), tally.on_device()) : 0;
}

bool Tenancy::ask_neighbours(Bytes size, absl::FunctionRef<bool()> retry) {
  DeviceDriver& driver = memory_.driver;
  if (driver.info.uuid.empty()) return false;
  const Bytes wanted = round_up(size, memory_.granule) + memory_.granule;
  const Nanos deadline = driver.backend.now() + kPatienceWithNeighbours;
  for (bool asked = false;; asked = true) {
    const Bytes free = look().value_or(0);
    // Memory may also have come back by itself since the last try.
    if ((asked || free >= wanted) && retry()) return true;
    const Nanos left = deadline - driver.backend.now();
    const bool none_can_help = free >= wanted || free + outside_.bytes() < size / 2;
    if (left <= Nanos{} || (none_can_help && !asked) ||
        size > excess(memory_.ceiling(), memory_.tally().on_device()))
      return false;
    bool any_gave = false;
    driver.transact([&] {
      attempt([&] { any_gave = owner_.ask_neighbours(driver.info.uuid, wanted, left); });
    });
    memory_.journal.count_wait_for_others(driver.backend.now() - (deadline - left));
    if (!any_gave) return false;
  }
}

DeviceShares Tenancy::shares() {
  DeviceDriver& driver = memory_.driver;
  if (!driver.device.is_gpu() || driver.forked()) return {};
  const Tally& tally = memory_.tally();
  std::optional<DeviceUsers> users;
  const Bytes held = tally.reserved;
  driver.transact(
      [&] { attempt([&] { users = driver.backend.users(driver.device.index, held); }); });
  const std::optional<Bytes> free = look();
  if (!free) return {};

  // Each part is cut to what is left, as the figures are not all of one instant.
  DeviceShares it{.total = driver.capacity};
  Bytes left = it.total;
  const auto take = [&left](Bytes size) {
    const Bytes part = std::min(size, left);
    left -= part;
    return part;
  };
  Bytes in_pools = 0;
  for (const auto* const pools : {&memory_.pools.in_use, &memory_.pools.released}) {
    for (const auto& [id, pool] : *pools)
      pool.for_each_free(0, [&](const Range* range) { in_pools += range->size; });
  }
  it.live = take(tally.on_device());
  it.idle_pools = take(in_pools);
  it.idle_cache = take(excess(tally.reserved, it.live + it.idle_pools));
  it.free = take(*free);
  if (users) {
    it.this_process = take(excess(users->own, held));
    std::ranges::sort(users->others, std::greater(), &DeviceUsers::Process::bytes);
    for (std::size_t i = 0; i < std::min(users->others.size(), it.neighbours.size()); ++i) {
      it.neighbours[i] = {.pid = users->others[i].pid, .bytes = take(users->others[i].bytes)};
      it.neighbours[i].name.set(users->others[i].name);
    }
  }
  it.unattributed = left;
  return it;
}

}  // namespace tally
