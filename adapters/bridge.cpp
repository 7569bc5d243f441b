#include "adapters/bridge.h"

#include <atomic>

#include "adapters/pluggable_hooks.h"
#include "backends/cuda/cuda_backend.h"
#include "process/attribution.h"
#include "process/exit_report.h"
#include "process/host/torch_streams.h"
#include "process/host/transports.h"
#include "process/ipc/handles.h"
#include "process/process_allocator.h"
#include "process/torch_settings.h"
#include "process/watch/board_folder.h"

namespace tally {
namespace {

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

  void enable_peer(Device device, Device peer) override { allocator_.enable_peer(device, peer); }
  void set_fraction(Device device, double fraction) override {
    allocator_.set_fraction(device, fraction);
  }
  double fraction(Device device) override { return allocator_.fraction(device); }
  bool has_pages(Device device) override { return imported_ || allocator_.has_pages(device); }
  bool in_green_context(Device device) override { return allocator_.in_green_context(device); }

  void retain_pool(Device device, PoolName name,
                   const std::shared_ptr<SegmentSource>& source) override {
    named_pools_.retain(device, name, source);
  }
  void release_pool(Device device, PoolName name) override {
    allocator_.end_expected_capture(device, name);
    named_pools_.release(device, name);
  }
  int pool_references(Device device, PoolName name) override {
    return named_pools_.references(device, name);
  }
  void set_pool_option(Device device, PoolName name, PoolOption option, bool on) override {
    allocator_.set_pool_option(device, named_pools_.id(device, name), option, on);
  }
  void return_pools(Selection selection, PoolName name) override {
    allocator_.return_pools(selection, name);
  }
  void begin_pool_scope(Device device, PoolName name, StreamFilter filter,
                        std::thread::id owner) override {
    named_pools_.begin(device, name, std::move(filter), owner);
  }
  void end_pool_scope(Device device, PoolName name, std::thread::id owner) override {
    named_pools_.end(device, name, owner);
  }
  void expect_capture(Device device, CurrentStream stream, PoolName name) override {
    prepare_for_capture(allocator_, device);
    allocator_.expect_capture(device, stream.handle, stream.lifetime, name,
                              named_pools_.life(device, name));
  }
  void end_expected_capture(Device device, PoolName name) override {
    allocator_.end_expected_capture(device, name);
  }
  Checkpoint take_checkpoint(Device device, PoolName name) override {
    return tally::take_checkpoint(allocator_, device, named_pools_.id(device, name));
  }
  std::vector<BlockView> restore_checkpoint(const Checkpoint& checkpoint) override {
    return tally::restore_checkpoint(allocator_, checkpoint);
  }

  void check_regions(std::optional<Device> device) override { allocator_.check_regions(device); }
  Region find_region(std::string_view name) override { return tally::find_region(name); }
  Paused pause(const PauseTarget& target, const Keeping& keeping) override {
    return allocator_.pause(target, keeping);
  }
  Bytes resume(const PauseTarget& target) override { return allocator_.resume(target); }
  Bytes bring_back() override { return allocator_.bring_back(); }

  SharedBlock share(Address address) override {
    const Export exported = allocator_.export_block(address);
    return {exported.offset, ipc::handle_of(allocator_, exported)};
  }
  std::shared_ptr<void> open_shared(Device device, const std::string& handle) override {
    imported_ = true;
    return ipc::open_handle(allocator_, device, handle);
  }

  Ledger& ledger() override { return allocator_.ledger(); }
  Statistics statistics(Device device) override { return allocator_.ledger().statistics(device); }
  Snapshot snapshot() override { return allocator_.ledger().snapshot(); }
  void reset_peaks(Selection selection) override { allocator_.ledger().reset_peaks(selection); }
  void reset_totals(Selection selection) override { allocator_.ledger().reset_totals(selection); }
  std::optional<Placement> locate(Address address, Device hint) override {
    return allocator_.locate(address, hint);
  }
  Placement segment_of(Address address) override { return allocator_.segment_of(address); }
  std::vector<SegmentView> layout(Device device, const std::function<void()>& meanwhile) override {
    return allocator_.layout(device, {}, meanwhile);
  }
  Bytes largest_idle(Device device) override { return allocator_.largest_idle(device); }
  void add_observer(Observer& observer) override { allocator_.add_observer(observer); }
  void remove_observer(Observer& observer) override { allocator_.remove_observer(observer); }
  ListenerId add_release_listener(ReleaseListener listener) override {
    return allocator_.add_release_listener(std::move(listener));
  }

  std::shared_ptr<ScopeLevel> open_level(std::string_view name, bool is_region) override {
    return tally::open_level(name, is_region);
  }
  void close_level(ScopeLevel& level) override { tally::close_level(level); }
  Levels current_levels() override { return tally::current_levels(); }
  ScopePtr make_scope(Levels levels) override { return tally::make_scope(std::move(levels)); }
  Tag current_tag() override { return tally::current_tag(); }
  void set_scope_relay(const ScopeRelay& relay) override { tally::set_scope_relay(relay); }
  void set_scope_finder(const Scope* (*find)()) override { tally::set_scope_finder(find); }
  void set_allocation_hook(void (*hook)()) override { tally::set_allocation_hook(hook); }
  void set_site_finder(Site (*find)()) override { tally::set_site_finder(find); }
  void mark_step() override { allocator_.mark_step(); }
  std::uint64_t steps() override { return allocator_.steps(); }
  std::vector<Growing> growth() override { return allocator_.growth(); }

  ForkGuard& fork_guard() override { return ForkGuard::current(); }
  std::string configure(std::string_view text) override {
    return allocator_.configure(text).text();
  }
  std::pair<std::string, std::string> cuda_versions() override {
    const VendorVersions versions = tally::cuda_versions();
    return {versions.built, versions.running};
  }
  void promise_peer_reports() override { tally::promise_peer_reports(); }
  void allow_timer(DeviceType type) override { allocator_.allow_timer(type); }
  void review_torch_settings(std::optional<std::string_view> text, bool pinned) override {
    tally::review_torch_settings(allocator_, text, pinned);
  }
  void serve_torch_streams() override { tally::serve_torch_streams(); }
  void note_torch_starting() override { tally::note_torch_starting(); }
  void meet_stream(int device, Stream stream) override {
    allocator_.meet_stream(process_gpu(device), stream);
  }
  void expect_transport() override { expect_ucx(); }
  void review_transports() override { allocator_.look_around(); }
  PluggableHooks pluggable_hooks() override { return tally::pluggable_hooks(); }
  void report_at_exit() override { ask_for_exit_report(); }
  std::string take_failure_trace() override { return tally::take_failure_trace(); }
  void finish() override { finish_process(); }
  std::string begin_run() override { return run_.emplace().name(); }
  std::pair<std::string, std::vector<std::string>> end_run() override {
    std::string lines;
    std::vector<std::string> traces;
    for (const BoardCopy& it : run_.value().boards()) {
      for (const Board::Row& row : it.rows()) {
        lines += closing_line(it.board->pid, it.role(), device_of(row), row.figures);
      }
      if (const std::string_view path = it.board->failure_trace.get(); !path.empty())
        traces.emplace_back(path);
    }
    run_.reset();
    return {lines, traces};
  }

 private:
  Allocator& allocator_ = process_allocator();
  NamedPools& named_pools_ = process_named_pools();
  std::atomic<bool> imported_ = false;
  std::optional<RunFolder> run_;
};

}  // namespace
}  // namespace tally

tally::Bridge* tally_private_bridge(const char* stamp) {
  if (std::string_view(stamp) != TALLY_STAMP) return nullptr;
  static auto* const bridge = new tally::ProcessBridge;
  return bridge;
}
