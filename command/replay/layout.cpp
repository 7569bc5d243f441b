#include "command/replay/layout.h"

#include <algorithm>
#include <span>

#include "backends/sim/sim_backend.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;

constexpr Bytes kDevicePage = 2 * kMiB;

class Surveyor {
 public:
  explicit Surveyor(const Scene& scene)
      : scene_(scene),
        events_(std::span(scene.trace.events).first(scene.played)),
        held_(scene.holdings),
        askers_(scene.trace.devices.size()) {}

  Layout run() && {
    find_askers();
    find_busy();
    for (const TraceEvent* const block : live_blocks(scene_.trace, scene_.played)) place(*block);
    for (const auto& [key, holding] : held_.all()) survey(holding);
    if (const Bytes unseen = excess(scene_.reserved, held_.bytes()); unseen > 0) {
      add({.size = unseen, .use = Layout::kIdle, .first = true});
    }
    return std::move(layout_);
  }

 private:
  void find_askers() {
    const std::size_t start = scene_.trace.start;
    for (const TraceEvent& event : events_.subspan(std::min(start, events_.size()))) {
      if (event.op == Op::kAlloc) askers_[event.device] = event;
    }
    if (scene_.failed != nullptr) askers_[scene_.failed->device] = *scene_.failed;
  }

  /// Freed memory on which a stream other than the asker's may still have work.
  void find_busy() {
    if (scene_.sharing == ReplayAllocator::Sharing::kAtOnce || events_.empty()) return;
    const Nanos since = (scene_.failed ? *scene_.failed : events_.back()).time - scene_.lag;
    std::size_t recent = events_.size();
    while (recent > 0 && events_[recent - 1].op != Op::kStep && events_[recent - 1].time > since) {
      --recent;
    }
    std::vector<const TraceEvent*> allocations;
    std::vector<bool> lent(scene_.trace.blocks);
    for (std::size_t i = 0; i < events_.size(); ++i) {
      const TraceEvent& event = events_[i];
      if (event.op == Op::kAlloc) allocations.push_back(&event);
      if (event.op == Op::kRecordStream && event.stream != allocations[event.block]->stream) {
        lent[event.block] = true;
      }
      if (i < recent || (event.op != Op::kAlloc && event.op != Op::kFree)) continue;
      const TraceEvent& block = *allocations[event.block];
      const Holding range{.address = scene_.place(block).first,
                          .size = round_up(block.size, 512),
                          .stream = block.stream,
                          .device = block.device};
      const bool foreign = block.stream != askers_[block.device].stream;
      event.op == Op::kFree && (foreign || lent[block.block]) ? busy_.add(range)
                                                              : busy_.remove(range);
    }
  }

  void place(const TraceEvent& block) {
    if (block.size == 0) return;
    const auto [address, size] = scene_.place(block);
    blocks_[{block.device, address}] = {address,     size,         block.size,
                                        block.block, block.stream, block.device};
    // If an allocator gets its memory where we cannot see it, at least the pages under its blocks
    // are known.
    for (Address at = address; at < address + size;) {
      const Holding* const next = held_.first_in(block.device, at, address + size - at);
      if (next == nullptr || next->address > at) {
        Address from = round_down(at, kDevicePage);
        Address to = next ? next->address : round_up(address + size, kDevicePage);
        while (const Holding* const other = held_.first_in(block.device, from, to - from)) {
          other->address < at ? from = other->end() : to = other->address;
        }
        held_.add({from, to - from, kDevicePage, block.stream, 0, block.device});
      }
      at = held_.first_in(block.device, at)->end();
    }
  }

  void survey(const Holding& holding) {
    const bool continues = holding.page != 0 && last_ != nullptr && last_->page != 0 &&
                           last_->device == holding.device && last_->end() == holding.address;
    if (last_ == nullptr || last_->device != holding.device) covered_ = 0;
    last_ = &holding;
    first_ = !continues;
    const auto end = blocks_.lower_bound({holding.device, holding.end()});
    for (auto it = blocks_.lower_bound({holding.device, holding.address}); it != end; ++it) {
      Layout::Span block = it->second;
      add_gap(holding, std::max(covered_, holding.address), block.address);
      block.first = std::exchange(first_, false);
      add(block);
      covered_ = std::max(covered_, block.address + block.size);
    }
    add_gap(holding, std::max(covered_, holding.address), holding.end());
  }

  void add_gap(const Holding& holding, Address from, Address to) {
    if (from >= to) return;
    const TraceEvent& asker = askers_[holding.device];
    const bool exclusive = scene_.sharing == ReplayAllocator::Sharing::kNever;
    if ((holding.pool != asker.pool && (exclusive || holding.pool != 0)) ||
        (exclusive && holding.stream != asker.stream)) {
      return add_free(holding, from, to, Layout::kStuck);
    }
    const Bytes page = holding.page != 0 ? holding.page : holding.size;
    const Address whole_from =
        std::min(to, holding.address + (from - holding.address + page - 1) / page * page);
    const Address whole_to =
        std::max(whole_from, holding.address + (to - holding.address) / page * page);
    add_unless_busy(holding, from, whole_from, Layout::kPartlyUsed);
    add_unless_busy(holding, whole_from, whole_to, Layout::kIdle);
    add_unless_busy(holding, whole_to, to, Layout::kPartlyUsed);
  }

  void add_unless_busy(const Holding& holding, Address from, Address to, Layout::Use use) {
    while (const Holding* const busy = busy_.first_in(holding.device, from, to - from)) {
      add_free(holding, from, busy->address, use);
      add_free(*busy, std::max(from, busy->address), std::min(to, busy->end()), Layout::kStuck);
      from = std::min(to, busy->end());
    }
    add_free(holding, from, to, use);
  }

  void add_free(const Holding& owner, Address from, Address to, Layout::Use use) {
    if (from >= to) return;
    add({.address = from,
         .size = to - from,
         .stream = use == Layout::kStuck ? owner.stream : 0,
         .device = owner.device,
         .use = use,
         .first = std::exchange(first_, false)});
  }

  void add(const Layout::Span& span) {
    const bool live = span.use == Layout::kLive;
    layout_.bytes[Layout::kLive] += span.requested;
    layout_.bytes[live ? Layout::kRounding : span.use] += span.size - span.requested;
    auto& spans = layout_.spans;
    if (!live && !span.first && spans.back().use == span.use &&
        spans.back().stream == span.stream) {
      spans.back().size += span.size;
    } else {
      spans.push_back(span);
    }
  }

  const Scene& scene_;
  const std::span<const TraceEvent> events_;
  Holdings held_;
  Holdings busy_;
  std::vector<TraceEvent> askers_;  // each device's latest request
  std::map<std::pair<std::uint8_t, Address>, Layout::Span> blocks_;
  Layout layout_;
  const Holding* last_ = nullptr;
  Address covered_ = 0;  // the end of the last block, which may span many pages
  bool first_ = true;
};

}  // namespace

Layout describe_layout(const Scene& scene) {
  return Surveyor(scene).run();
}

std::vector<const TraceEvent*> live_blocks(const Trace& trace, std::size_t played) {
  std::vector<const TraceEvent*> blocks;
  for (const TraceEvent& event : std::span(trace.events).first(played)) {
    if (event.op == Op::kAlloc) blocks.push_back(&event);
    if (event.op == Op::kFree) blocks[event.block] = nullptr;
  }
  std::erase(blocks, nullptr);
  return blocks;
}

}  // namespace tally
