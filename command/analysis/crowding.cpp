#include "command/analysis/crowding.h"

#include "base/text.h"
#include "command/analysis/notes.h"

namespace tally {
namespace {

// A context and the usual libraries take less than these parts of a GPU.
constexpr Bytes kOthersHaveOnePartIn = 5;
constexpr Bytes kOutsideGainedOnePartIn = 20;

Bytes noted_outside(const Trace& trace, std::string_view op) {
  for (const TraceNote& it : trace.notes) {
    if (it.op == op && it.text == "outside") return *it.size;
  }
  return 0;
}

Crowding leak_outside(const Trace& trace, const DeviceShares& shares) {
  const std::string where = shares.is_divided()
                                ? "a library in this process"
                                : "a library in this process, or by another process";
  return {
      concat("Leak: the memory outside tallyalloc has gained ",
             format_bytes(noted_outside(trace, "gain")), ", at ",
             format_bytes(noted_outside(trace, "rate")), " a second. It is kept by ", where, "."),
      "Look for a call in the loop that takes memory from the driver itself, as with cudaMalloc, "
      "or that makes a new "
      "handle, plan, communicator or kernel each time.",
      true};
}

Crowding held_by_others(const DeviceShares& shares) {
  const DeviceShares::Neighbour& largest = shares.neighbours[0];
  const bool is_own = shares.this_process > std::max(largest.bytes, shares.unattributed);
  return {
      concat("Held by others: ", format_bytes(shares.outside()), " of the GPU's ",
             format_bytes(shares.total),
             " is not this allocator's, and the job would fit without that."),
      is_own ? "Have the other libraries in this process give their memory back, or put them on "
               "tallyalloc too."
      : largest.bytes > shares.unattributed
          ? concat("Use another GPU, or end process ", largest.pid,
                   ". Under tallyalloc it would give up its idle memory.")
          : "Find the GPU's other users with nvidia-smi or amd-smi. End them, or use another GPU."};
}

}  // namespace

std::optional<Crowding> find_crowding(const Trace& trace, Bytes need, Bytes room) {
  const DeviceShares shares = shares_of(trace);
  if (need <= room && need + shares.idle_pools > room) {
    return Crowding{
        concat("Idle pools: ", format_bytes(shares.idle_pools),
               " is idle in the pools of graphs and MemPools, which no other request may use."),
        "Delete the graphs and MemPools that are no longer needed and call empty_cache(), or "
        "capture all graphs into one pool."};
  }
  // Under a limit, what others hold makes no difference.
  const bool is_limited = room + shares.outside() + shares.total / 100 < shares.total;
  if (is_limited || need > shares.total || need <= room) return {};
  const Bytes gained = noted_outside(trace, "gain");
  if (gained >= shares.total / kOutsideGainedOnePartIn &&
      (!shares.is_divided() || shares.this_process >= gained / 2)) {
    return leak_outside(trace, shares);
  }
  if (shares.outside() >= shares.total / kOthersHaveOnePartIn) return held_by_others(shares);
  return {};
}

}  // namespace tally
