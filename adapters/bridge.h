// The process-wide allocator, as the Python package and the PyTorch adapter reach it. They are
// separate binaries, and the adapter is compiled on the user's machine.
//
// This is no public interface. It changes freely, and a stamp of the headers that it includes keeps
// apart any two builds that disagree. A caller links to nothing else in the library, so of those
// headers it can use only what is inline. Failures are thrown as Error.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "accounting/ledger.h"
#include "accounting/memory_event.h"
#include "allocator/checkpoint.h"
#include "allocator/device/out_of_memory.h"
#include "allocator/device/request.h"
#include "allocator/heap/pool_options.h"
#include "allocator/heap/views.h"
#include "allocator/memory/pause_request.h"
#include "allocator/reclaim/release.h"
#include "process/keeper.h"
#include "process/scope.h"

namespace tally {

/// The stream that is current where a capture begins.
struct CurrentStream {
  Stream handle = Stream::kDefault;
  Lifetime lifetime = Lifetime::kUnknown;
};

struct SharedBlock {
  Bytes offset = 0;  ///< From the address that the handle opens at.
  std::string handle;
};

/// What PyTorch's pluggable allocator takes beside the C ABI, by the name of the hook's setter.
using PluggableHooks = std::vector<std::pair<std::string, std::uintptr_t>>;

/// The parts below are never destroyed. Where a method has no comment, see what bridge.cpp calls.
class BridgePart {
 public:
  BridgePart() = default;
  BridgePart(const BridgePart&) = delete;
  BridgePart& operator=(const BridgePart&) = delete;
  virtual ~BridgePart() = default;
};

/// Private pools by PyTorch's names for them, and the captures that use them.
class BridgePools : public BridgePart {
 public:
  virtual void retain(Device device, PoolName name,
                      const std::shared_ptr<SegmentSource>& source) = 0;
  virtual void release(Device device, PoolName name) = 0;
  virtual int references(Device device, PoolName name) = 0;
  virtual void set_option(Device device, PoolName name, PoolOption option, bool on) = 0;
  virtual void return_released(Selection selection, PoolName name) = 0;
  virtual void begin_scope(Device device, PoolName name, StreamFilter filter,
                           std::thread::id owner) = 0;
  virtual void end_scope(Device device, PoolName name, std::thread::id owner) = 0;
  /// `name` is that of the graph's pool, or empty.
  virtual void begin_capture(Device device, CurrentStream stream, PoolName name) = 0;
  virtual void end_capture(Device device, PoolName name) = 0;
  virtual Checkpoint take_checkpoint(Device device, PoolName name) = 0;
  virtual std::vector<BlockView> restore_checkpoint(const Checkpoint& checkpoint) = 0;
};

class BridgePauses : public BridgePart {
 public:
  virtual void check_regions(std::optional<Device> device) = 0;
  virtual Region find_region(std::string_view name) = 0;
  virtual Paused pause(const PauseTarget& target, const Keeping& keeping) = 0;
  virtual Bytes resume(const PauseTarget& target) = 0;
  virtual Bytes bring_back() = 0;
};

/// Counts, blocks and events. These open no device.
class BridgeFigures : public BridgePart {
 public:
  /// For a caller that links the accounting library, as the Python extension does.
  virtual Ledger& ledger() = 0;
  virtual Statistics statistics(Device device) = 0;
  virtual Snapshot snapshot() = 0;
  virtual void reset_peaks(Selection selection) = 0;
  virtual void reset_totals(Selection selection) = 0;
  virtual std::optional<Placement> locate(Address address, Device hint) = 0;
  virtual Placement segment_of(Address address) = 0;
  virtual std::vector<SegmentView> layout(Device device,
                                          const std::function<void()>& meanwhile) = 0;
  virtual Bytes largest_idle(Device device) = 0;
  virtual void add_observer(Observer& observer) = 0;
  virtual ListenerId add_release_listener(ReleaseListener listener) = 0;
  virtual void mark_step() = 0;
  virtual std::uint64_t steps() = 0;
  virtual std::vector<Growing> growth() = 0;
  /// Each holder, with the addresses of a few of its blocks.
  virtual std::vector<std::pair<Holder, std::vector<Address>>> holders(Device device) = 0;
  virtual DeviceShares shares(Device device) = 0;
};

/// Who allocates. See process/attribution.h.
struct BridgeScopes {
  std::shared_ptr<ScopeLevel> (*open_level)(std::string_view name, bool is_region);
  void (*close_level)(ScopeLevel& level);
  Levels (*current_levels)();
  ScopePtr (*make_scope)(Levels levels);
  Tag (*current_tag)();
  void (*set_scope_relay)(const ScopeRelay& relay);
  void (*set_scope_finder)(const Scope* (*find)());
  void (*set_allocation_hook)(void (*hook)());
  void (*set_site_finder)(Site (*find)());
};

/// Settings, and what the host program says of itself.
class BridgeSetUp : public BridgePart {
 public:
  /// For ForkGuard::adopt().
  virtual ForkGuard& fork_guard() = 0;
  /// Gives the text of the settings that held before.
  virtual std::string configure(std::string_view text) = 0;
  virtual void set_fraction(Device device, double fraction) = 0;
  virtual double fraction(Device device) = 0;
  /// Those built with and running. Empty for what is absent.
  virtual std::pair<std::string, std::string> cuda_versions() = 0;
  /// The caller will report all peer access, so pages are safe beside several GPUs.
  virtual void promise_peer_reports() = 0;
  /// The caller will announce every capture on devices of this type.
  virtual void allow_timer(DeviceType type) = 0;
  /// Takes in PyTorch's settings, or if there is no text those of the environment. `pinned` says
  /// whether the ones for pinned memory are ours to follow.
  virtual void review_torch_settings(std::optional<std::string_view> text, bool pinned) = 0;
  virtual void serve_torch_streams() = 0;
  virtual void note_torch_starting() = 0;
  /// The program has given PyTorch a stream of its own.
  virtual void meet_stream(int device, Stream stream) = 0;
  /// Before and after a network library is imported. See process/host/transports.h.
  virtual void expect_transport() = 0;
  virtual void review_transports() = 0;
  virtual PluggableHooks pluggable_hooks() = 0;
};

/// What is said at the end of a process, or of all those under a launcher. See
/// process/exit_report.h.
class BridgeReports : public BridgePart {
 public:
  virtual void report_at_exit() = 0;
  virtual std::vector<std::string> take_failure_traces() = 0;
  virtual void set_keeper_finder(KeeperFinder find) = 0;
  virtual void finish() = 0;
  /// Gives the value of TALLYALLOC_REPORT.
  virtual std::string begin_run() = 0;
  /// Gives the closing lines of its processes, and their traces of out-of-memory errors.
  virtual std::pair<std::string, std::vector<std::string>> end_run() = 0;
};

class Bridge : public BridgePart {
 public:
  /// Follows the pool scopes, and gives the block the thread's tag.
  virtual Address allocate(Request&& request) = 0;
  /// Does not use the handle of a stream that may have been destroyed.
  virtual bool deallocate_if_ours(Address address, Device hint) = 0;
  virtual bool record_stream(Address address, Stream stream, int device, Lifetime lifetime) = 0;
  virtual void release(Selection selection) = 0;

  virtual void enable_peer(Device device, Device peer) = 0;
  /// Whether any memory here may be pages, of this process or another.
  virtual bool has_pages(Device device) = 0;
  virtual bool in_green_context(Device device) = 0;
  virtual SharedBlock share(Address address) = 0;
  /// The mapping lasts as long as the pointer. Null for a kind of handle that is not known here.
  virtual std::shared_ptr<void> open_shared(Device device, const std::string& handle) = 0;

  virtual BridgePools& pools() = 0;
  virtual BridgePauses& pauses() = 0;
  virtual BridgeFigures& figures() = 0;
  virtual const BridgeScopes& scopes() = 0;
  virtual BridgeSetUp& set_up() = 0;
  virtual BridgeReports& reports() = 0;
};

}  // namespace tally

/// Null if `stamp` is not the library's own. Throws if the process's settings are bad.
extern "C" __attribute__((visibility("default"))) tally::Bridge* tally_private_bridge(
    const char* stamp);
