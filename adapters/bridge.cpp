#include "adapters/bridge.h"

#include <atomic>

#include "adapters/pluggable_hooks.h"
#include "allocator/pausing.h"
#include "allocator/peers.h"
#include "backends/cuda/cuda_backend.h"
#include "process/attribution.h"
#include "process/exit_report.h"
#include "process/host/torch_streams.h"
#include "process/host/transports.h"
#include "process/ipc/handles.h"
#include "process/process_allocator.h"
#include "process/torch_settings.h"
#include "process/watch/board_folder.h"
#include "process/watch/failure_traces.h"

namespace tally {
namespace {

class ProcessPools final : public BridgePools {
 public:
  void retain(Device device, PoolName name, const std::shared_ptr<SegmentSource>& source) override {
    named_.retain(device, name, source);
  }
  void release(Device device, PoolName name) override {
    end_capture(device, name);
    named_.release(device, name);
  }
  int references(Device device, PoolName name) override { return named_.references(device, name); }
  void set_option(Device device, PoolName name, PoolOption option, bool on) override {
    const PoolId id = named_.id(device, name);
    allocator_.device(device).pools.set_option(id, option, on);
  }
  void return_released(Selection selection, PoolName name) override {
    for (const auto& it : allocator_.devices.all()) {
      if (selection.contains(it->device())) it->pools.return_released(name);
    }
  }
  void begin_scope(Device device, PoolName name, StreamFilter filter,
                   std::thread::id owner) override {
    named_.begin(device, name, std::move(filter), owner);
  }
  void end_scope(Device device, PoolName name, std::thread::id owner) override {
    named_.end(device, name, owner);
  }
  void begin_capture(Device device, CurrentStream stream, PoolName name) override {
    prepare_for_capture(allocator_, device);
    allocator_.device(device).captures.begin(stream.handle, named_.life(device, name), name,
                                             stream.lifetime);
  }
  void end_capture(Device device, PoolName name) override {
    if (DeviceCache* const cache = allocator_.devices.find(device)) cache->captures.end(name);
  }
  Checkpoint take_checkpoint(Device device, PoolName name) override {
    return tally::take_checkpoint(allocator_, device, named_.id(device, name));
  }
  std::vector<BlockView> restore_checkpoint(const Checkpoint& checkpoint) override {
    return tally::restore_checkpoint(allocator_, checkpoint);
  }

 private:
  Allocator& allocator_ = process_allocator();
  NamedPools& named_ = process_named_pools();
};

class ProcessPauses final : public BridgePauses {
 public:
  void check_regions(std::optional<Device> device) override {
    tally::check_regions(process_allocator(), device);
  }
  Region find_region(std::string_view name) override { return tally::find_region(name); }
  Paused pause(const PauseTarget& target, const Keeping& keeping) override {
    return tally::pause(process_allocator(), target, keeping);
  }
  Bytes resume(const PauseTarget& target) override {
    return tally::resume(process_allocator(), target);
  }
  Bytes bring_back() override { return tally::bring_back(process_allocator()); }
};

class ProcessFigures final : public BridgeFigures {
 public:
  Ledger& ledger() override { return allocator_.ledger; }
  Statistics statistics(Device device) override { return ledger().statistics(device); }
  Snapshot snapshot() override { return ledger().snapshot(); }
  void reset_peaks(Selection selection) override { ledger().reset_peaks(selection); }
  void reset_totals(Selection selection) override { ledger().reset_totals(selection); }
  std::optional<Placement> locate(Address address, Device hint) override {
    return allocator_.locate(address, hint);
  }
  Placement segment_of(Address address) override { return allocator_.segment_of(address); }
  std::vector<SegmentView> layout(Device device, const std::function<void()>& meanwhile) override {
    DeviceCache* const cache = allocator_.devices.find(device);
    return cache != nullptr ? cache->views.layout({}, meanwhile) : std::vector<SegmentView>();
  }
  Bytes largest_idle(Device device) override {
    DeviceCache* const cache = allocator_.devices.find(device);
    return cache != nullptr ? cache->views.largest_idle() : 0;
  }
  void add_observer(Observer& observer) override { allocator_.devices.add_observer(observer); }
  ListenerId add_release_listener(ReleaseListener listener) override {
    return allocator_.listeners.add(std::move(listener));
  }
  void mark_step() override { allocator_.steps.mark(allocator_.devices); }
  std::uint64_t steps() override { return allocator_.steps.count(); }
  std::vector<Growing> growth() override { return allocator_.steps.growth(allocator_.devices); }
  std::vector<std::pair<Holder, std::vector<Address>>> holders(Device device) override {
    DeviceCache* const cache = allocator_.devices.find(device);
    if (cache == nullptr) return {};
    const std::vector<Holder> all = cache->views.holders();
    std::vector<std::pair<Holder, std::vector<Address>>> sampled;
    for (auto& blocks : cache->views.sample_blocks(all))
      sampled.emplace_back(all[sampled.size()], std::move(blocks));
    return sampled;
  }
  DeviceShares shares(Device device) override {
    DeviceCache* const cache = allocator_.devices.find(device);
    return cache != nullptr ? cache->views.shares() : DeviceShares{};
  }

 private:
  Allocator& allocator_ = process_allocator();
};

constexpr BridgeScopes kScopes{open_level,       close_level,         current_levels,
                               make_scope,       current_tag,         set_scope_relay,
                               set_scope_finder, set_allocation_hook, set_site_finder};

class ProcessSetUp final : public BridgeSetUp {
 public:
  ForkGuard& fork_guard() override { return ForkGuard::current(); }
  std::string configure(std::string_view text) override {
    return configuration_.change(text).text();
  }
  void set_fraction(Device device, double fraction) override {
    configuration_.set_fraction(device, fraction);
  }
  double fraction(Device device) override { return configuration_.fraction(device); }
  std::pair<std::string, std::string> cuda_versions() override {
    const VendorVersions versions = tally::cuda_versions();
    return {versions.built, versions.running};
  }
  void promise_peer_reports() override { tally::promise_peer_reports(); }
  void allow_timer(DeviceType type) override { configuration_.allow_timer(type); }
  void review_torch_settings(std::optional<std::string_view> text, bool pinned) override {
    tally::review_torch_settings(process_allocator(), text, pinned);
  }
  void serve_torch_streams() override { tally::serve_torch_streams(); }
  void note_torch_starting() override { tally::note_torch_starting(); }
  void meet_stream(int device, Stream stream) override {
    process_allocator().device(process_gpu(device)).meet_stream(stream);
  }
  void expect_transport() override { expect_ucx(); }
  void review_transports() override { look_around(process_allocator()); }
  PluggableHooks pluggable_hooks() override { return tally::pluggable_hooks(); }

 private:
  Configuration& configuration_ = process_allocator().configuration;
};

class ProcessReports final : public BridgeReports {
 public:
  void report_at_exit() override { ask_for_exit_report(); }
  std::vector<std::string> take_failure_traces() override { return tally::take_failure_traces(); }
  void set_keeper_finder(KeeperFinder find) override { tally::set_keeper_finder(find); }
  void finish() override { finish_process(); }
  std::string begin_run() override { return run_.emplace().name(); }
  std::pair<std::string, std::vector<std::string>> end_run() override {
    std::string lines;
    std::vector<std::string> traces;
    for (const BoardCopy& it : run_.value().boards()) {
      for (const Board::Row& row : it.rows()) {
        lines += closing_line(it.role(), label_of(row), row.figures);
      }
      if (const std::string_view path = it.board->failure_trace.get(); !path.empty())
        traces.emplace_back(path);
    }
    run_.reset();
    return {lines, traces};
  }

 private:
  std::optional<RunFolder> run_;
};

class ProcessBridge final : public Bridge {
 public:
  Address allocate(Request&& request) override {
    attribute(request);
    return named_pools_.allocate(request);
  }
  bool deallocate_if_ours(Address address, Device hint) override {
    return allocator_.deallocate_if_ours(address, kNoStream, hint);
  }
  bool record_stream(Address address, Stream stream, int device, Lifetime lifetime) override {
    return allocator_.record_stream(address, stream, device, lifetime);
  }
  void release(Selection selection) override { allocator_.release(selection); }

  void enable_peer(Device device, Device peer) override {
    tally::enable_peer(allocator_, device, peer);
  }
  bool has_pages(Device device) override {
    return imported_ || allocator_.device(device).views.paging() != nullptr;
  }
  bool in_green_context(Device device) override {
    return allocator_.device(device).driver().backend.in_green_context(device.index);
  }
  SharedBlock share(Address address) override {
    const Export exported = export_block(allocator_, address);
    return {exported.offset, ipc::handle_of(allocator_, exported)};
  }
  std::shared_ptr<void> open_shared(Device device, const std::string& handle) override {
    imported_ = true;
    return ipc::open_handle(allocator_, device, handle);
  }

  BridgePools& pools() override { return pools_; }
  BridgePauses& pauses() override { return pauses_; }
  BridgeFigures& figures() override { return figures_; }
  const BridgeScopes& scopes() override { return kScopes; }
  BridgeSetUp& set_up() override { return set_up_; }
  BridgeReports& reports() override { return reports_; }

 private:
  Allocator& allocator_ = process_allocator();
  NamedPools& named_pools_ = process_named_pools();
  std::atomic<bool> imported_ = false;
  ProcessPools pools_;
  ProcessPauses pauses_;
  ProcessFigures figures_;
  ProcessSetUp set_up_;
  ProcessReports reports_;
};

}  // namespace
}  // namespace tally

tally::Bridge* tally_private_bridge(const char* stamp) {
  if (std::string_view(stamp) != TALLY_STAMP) return nullptr;
  static auto* const bridge = new tally::ProcessBridge;
  return bridge;
}
