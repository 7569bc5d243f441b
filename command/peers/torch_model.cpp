// A model of PyTorch's CUDA caching allocator: its choices of block, segment and page, made over a
// back end. tests/command/test_torch.py holds it to the real one, request by request.
#include <deque>
#include <list>
#include <map>
#include <set>
#include <tuple>

#include "command/peers/address_order.h"
#include "command/peers/peers.h"
#include "command/peers/torch_rules.h"
#include "command/replay/replay_machine.h"

namespace tally {
namespace {

struct BlockPool;

/// A run of addresses in one segment. Those of a segment tile it, and are neighbours in the map.
struct Piece {
  enum class State : std::uint8_t { kTaken, kFree, kUnmapped };

  Bytes size = 0;
  Address segment = 0;
  Address segment_rank = 0;  ///< The address that the segment would have on a GPU.
  BlockPool* block_pool = nullptr;
  State state = State::kTaken;
  std::uint64_t free_since = 0;  ///< In searches for a large block.
};

using State = Piece::State;
using Pieces = std::map<Address, Piece>;
using At = Pieces::iterator;

/// The memory of one stream, pool and size band. Nothing passes from one to another.
struct BlockPool {
  Stream stream{};
  PoolId pool{};
  bool small = false;
  std::map<std::pair<Bytes, Address>, At> free;  ///< By size and then rank.
  std::map<Address, At> unmapped;
};

class TorchDevice {
 public:
  TorchDevice(ReplayMachine& machine, int device, const TorchRules& rules, Bytes limit)
      : backend_(*machine.backend()),
        simulated_(machine.simulated()),
        device_(device),
        rules_(rules),
        memory_(backend_.describe(device).memory),
        limit_(rules.fraction == 1
                   ? limit
                   : std::min(limit,
                              static_cast<Bytes>(rules.fraction * static_cast<double>(memory_)))) {
    if (rules.expandable) backend_.open(device);
  }

  std::uint64_t flushes() const { return flushes_; }
  Bytes size_at(Address address) const { return pieces_.at(address).size; }

  Address allocate(Bytes requested, Stream stream, PoolId pool) {
    collect_events(false);
    const Bytes size = rules_.round(requested);
    const bool small = size <= TorchRules::kLargestSmall;
    BlockPool& block_pool =
        block_pools_.try_emplace({pool, small, stream}, BlockPool{stream, pool, small})
            .first->second;
    At piece = best_fit(block_pool, size);
    if (piece == none()) piece = serve_miss(block_pool, size);
    if (piece == none()) {
      throw Error(Errc::kOutOfMemory, "out of memory: a request for ", format_bytes(requested),
                  " failed with ", format_bytes(reserved_), " reserved");
    }
    unlist(piece);
    if (rules_.splits(piece->second.size, size)) list(cut(piece, size), State::kFree);
    return piece->first;
  }

  void record_stream(Address address, Stream stream) {
    if (pieces_.at(address).block_pool->stream != stream) uses_[address].insert(stream);
  }

  void free(Address address) {
    const auto uses = uses_.find(address);
    if (uses == uses_.end()) {
      merge(pieces_.find(address), State::kFree);
      return;
    }
    for (const Stream stream : uses->second) events_[stream].emplace_back(record(stream), address);
  }

  void drop_pool(PoolId pool) { dropped_.insert(pool); }

  void empty_cache() {
    collect_events(true);
    for (auto& [key, block_pool] : block_pools_) {
      if (block_pool.pool != PoolId::kNone && !dropped_.contains(block_pool.pool)) continue;
      std::vector<At> idle;
      idle.reserve(block_pool.free.size());
      for (const auto& [size, piece] : block_pool.free) idle.push_back(piece);
      for (const At piece : idle) {
        if (rules_.expandable) {
          unmap(piece);
        } else if (whole(piece)) {
          free_segment(piece);
        }
      }
    }
  }

 private:
  At none() { return pieces_.end(); }

  At before(At piece) { return piece->first == piece->second.segment ? none() : std::prev(piece); }

  At after(At piece) {
    const At next = std::next(piece);
    return next != none() && next->second.segment == piece->second.segment ? next : none();
  }

  static Address rank(At piece) {
    return piece->second.segment_rank + (piece->first - piece->second.segment);
  }

  bool is(At piece, State state) { return piece != none() && piece->second.state == state; }
  bool whole(At piece) { return before(piece) == none() && after(piece) == none(); }

  void list(At at, State state) const {
    Piece& piece = at->second;
    piece.state = state;
    piece.free_since = searches_;
    if (state == State::kFree) {
      piece.block_pool->free.emplace(std::pair(piece.size, rank(at)), at);
    } else {
      piece.block_pool->unmapped.emplace(at->first, at);
    }
  }

  void unlist(At at) {
    Piece& piece = at->second;
    if (piece.state == State::kFree) piece.block_pool->free.erase({piece.size, rank(at)});
    if (piece.state == State::kUnmapped) piece.block_pool->unmapped.erase(at->first);
    piece.state = State::kTaken;
  }

  /// Leaves `size` bytes to an unlisted piece, and gives the rest.
  At cut(At piece, Bytes size) {
    Piece rest = piece->second;
    rest.size -= size;
    piece->second.size = size;
    return pieces_.emplace_hint(std::next(piece), piece->first + size, rest);
  }

  /// Lists an unlisted piece, joined with its neighbours in the same state.
  At merge(At piece, State state) {
    const auto join = [this](At front, At back) {
      unlist(front);
      unlist(back);
      front->second.size += back->second.size;
      pieces_.erase(back);
      return front;
    };
    if (is(after(piece), state)) join(piece, after(piece));
    if (is(before(piece), state)) piece = join(before(piece), piece);
    list(piece, state);
    return piece;
  }

  At best_fit(BlockPool& block_pool, Bytes size) {
    if (!block_pool.small && block_pool.pool == PoolId::kNone) ++searches_;
    auto found = block_pool.free.lower_bound({size, 0});
    if (found == block_pool.free.end()) return none();
    // A block that can grow counts as large as it could become.
    const auto reach = [this](At piece) {
      return piece->second.size +
             (is(after(piece), State::kUnmapped) ? after(piece)->second.size : 0);
    };
    while (rules_.expandable && std::next(found) != block_pool.free.end() &&
           reach(std::next(found)->second) < reach(found->second)) {
      ++found;
    }
    return rules_.oversize(found->first.first, size) ? none() : found->second;
  }

  At serve_miss(BlockPool& block_pool, Bytes size) {
    if (limit_ != kUnlimited && rules_.collection_threshold > 0) collect_garbage();
    At piece = grow(block_pool, size);
    if (piece != none()) return piece;
    ++flushes_;
    if (free_oversize(block_pool, size)) piece = grow(block_pool, size);
    if (piece != none()) return piece;
    empty_cache();
    return grow(block_pool, size);
  }

  /// Gives a free piece of at least `size`, or none.
  At grow(BlockPool& block_pool, Bytes size) {
    const Bytes segment = rules_.segment_for(size);
    if (reserved_ + segment > limit_) return none();
    try {
      if (rules_.expandable) return expand(block_pool, size);
      const Address base = backend_.allocate_segment(device_, segment);
      reserved_ += segment;
      return merge(pieces_
                       .emplace(base, Piece{segment, base, simulated_ ? order_.take(segment) : base,
                                            &block_pool})
                       .first,
                   State::kFree);
    } catch (const Error& error) {
      if (error.code() != Errc::kOutOfMemory) throw;
      return none();
    }
  }

  void free_segment(At piece) {
    backend_.free_segment(backend_.demand_pass(device_), device_, piece->first);
    if (simulated_) order_.give_back(rank(piece), piece->second.size);
    reserved_ -= piece->second.size;
    unlist(piece);
    pieces_.erase(piece);
  }

  /// Frees the smallest oversize block that would do, or else the largest ones until they would.
  bool free_oversize(BlockPool& block_pool, Bytes size) {
    if (rules_.max_split == kUnlimited || rules_.expandable) return false;
    Bytes wanted = std::max(size, rules_.max_split);
    auto found = block_pool.free.lower_bound({wanted, 0});
    while (wanted > 0 && !block_pool.free.empty()) {
      const At piece = (found != block_pool.free.end() ? found : std::prev(found))->second;
      if (piece->second.size < rules_.max_split || !whole(piece)) break;
      wanted = excess(wanted, piece->second.size);
      free_segment(piece);
    }
    return wanted == 0;
  }

  /// Frees the large segments that have been idle for longer than the mean, in rounds.
  void collect_garbage() {
    const auto target =
        static_cast<Bytes>(rules_.collection_threshold * static_cast<double>(limit_));
    if (reserved_ <= target || rules_.expandable) return;
    std::list<At> idle;
    for (const auto& [key, block_pool] : block_pools_) {
      if (block_pool.small || block_pool.pool != PoolId::kNone) continue;
      for (const auto& [size, piece] : block_pool.free) {
        if (whole(piece)) idle.push_back(piece);
      }
    }
    while (reserved_ > target && !idle.empty()) {
      std::uint64_t ages = 0;
      for (const At piece : idle) ages += searches_ - piece->second.free_since;
      idle.remove_if([&, count = idle.size()](At piece) {
        const bool old = (searches_ - piece->second.free_since) * count >= ages;
        if (old) free_segment(piece);
        return old;
      });
    }
  }

  /// The start of the lowest run of free and unmapped pieces that has room, and is not all mapped.
  At find_room(BlockPool& block_pool, Bytes size) {
    for (const auto& [address, hole] : block_pool.unmapped) {
      const At first = is(before(hole), State::kFree) ? before(hole) : hole;
      Bytes room = 0;
      for (At it = first; room < size && it != none() && !is(it, State::kTaken); it = after(it)) {
        room += it->second.size;
      }
      if (room >= size) return first;
    }
    const Bytes page = rules_.page(block_pool.small);
    const Bytes span = (memory_ + memory_ / 8 + page - 1) / page * page;
    if (size > span) throw Error(Errc::kOutOfMemory, "larger than the device");
    const Address base = backend_.reserve(device_, span);
    return merge(pieces_.emplace(base, Piece{span, base, base, &block_pool}).first,
                 State::kUnmapped);
  }

  At expand(BlockPool& block_pool, Bytes size) {
    At piece = find_room(block_pool, size);
    if (is(piece, State::kUnmapped)) piece = map(piece, size);
    while (piece->second.size < size) piece = map(after(piece), size - piece->second.size);
    return piece;
  }

  /// Puts pages behind the first `wanted` bytes of a hole, or all of it.
  At map(At hole, Bytes wanted) {
    const Bytes page = rules_.page(hole->second.block_pool->small);
    const Bytes size = std::min(hole->second.size, (wanted + page - 1) / page * page);
    std::vector<PageHandle> handles;
    try {
      while (handles.size() * page < size) handles.push_back(backend_.create_page(device_, page));
    } catch (const Error&) {
      for (const PageHandle handle : handles) backend_.release_page(device_, handle);
      throw;
    }
    for (std::size_t i = 0; i < handles.size(); ++i) {
      backend_.map(device_, hole->first + i * page, page, handles[i]);
      pages_[hole->first + i * page] = handles[i];
    }
    backend_.grant(device_, hole->first, size, {&device_, 1});
    reserved_ += size;
    unlist(hole);
    if (size < hole->second.size) list(cut(hole, size), State::kUnmapped);
    return merge(hole, State::kFree);
  }

  /// Gives back the whole pages inside a free piece.
  void unmap(At piece) {
    const Address base = piece->second.segment;
    const Bytes page = rules_.page(piece->second.block_pool->small);
    const Address from = base + (piece->first - base + page - 1) / page * page;
    const Address to = base + (piece->first + piece->second.size - base) / page * page;
    if (from >= to) return;
    const Event marker = record(piece->second.block_pool->stream);
    backend_.wait(backend_.demand_pass(device_), device_, marker);
    spare_events_.push_back(marker);
    for (Address at = from; at < to; at += page) {
      const PageHandle handle = pages_.extract(at).mapped();
      backend_.unmap(device_, at, page, handle);
      backend_.release_page(device_, handle);
    }
    reserved_ -= to - from;
    unlist(piece);
    if (to < piece->first + piece->second.size) list(cut(piece, to - piece->first), State::kFree);
    if (from > piece->first)
      list(std::exchange(piece, cut(piece, from - piece->first)), State::kFree);
    piece = merge(piece, State::kUnmapped);
    if (!whole(piece)) return;
    backend_.unreserve(device_, base, piece->second.size);
    unlist(piece);
    pieces_.erase(piece);
  }

  Event record(Stream stream) {
    if (spare_events_.empty()) spare_events_.push_back(backend_.create_event(device_));
    const Event event = spare_events_.back();
    spare_events_.pop_back();
    backend_.record(device_, event, stream);
    return event;
  }

  /// Frees the blocks that every other stream is done with.
  void collect_events(bool wait) {
    for (auto& [stream, queue] : events_) {
      for (; !queue.empty(); queue.pop_front()) {
        const auto [event, address] = queue.front();
        if (wait) backend_.wait(backend_.demand_pass(device_), device_, event);
        if (!wait && !backend_.is_done(device_, event)) break;
        spare_events_.push_back(event);
        std::set<Stream>& waiting = uses_[address];
        waiting.erase(stream);
        if (!waiting.empty()) continue;
        uses_.erase(address);
        free(address);
      }
    }
  }

  Backend& backend_;
  const bool simulated_;
  const int device_;
  const TorchRules& rules_;
  const Bytes memory_;
  const Bytes limit_;
  Bytes reserved_ = 0;
  std::uint64_t flushes_ = 0;
  std::uint64_t searches_ = 0;
  Pieces pieces_;
  AddressOrder order_;
  std::map<std::tuple<PoolId, bool, Stream>, BlockPool> block_pools_;
  std::set<PoolId> dropped_;
  std::map<Address, PageHandle> pages_;
  std::map<Address, std::set<Stream>> uses_;
  std::map<Stream, std::deque<std::pair<Event, Address>>> events_;
  std::vector<Event> spare_events_;
};

class TorchModel final : public ReplayAllocator {
 public:
  TorchModel(ReplayMachine& machine, const TorchRules& rules, Bytes limit)
      : machine_(machine), rules_(rules), limit_(limit) {}

  Address allocate(const Block& block, PoolId pool) override {
    return on(block.device).allocate(block.size, block.stream, pool);
  }
  void free(const Block& block) override { on(block.device).free(block.address); }
  void record_stream(const Block& block, Stream stream) override {
    on(block.device).record_stream(block.address, stream);
  }
  void release(int device) override {
    on(device).empty_cache();
    ++releases_;
  }
  PoolId create_pool(int /*device*/) override { return PoolId{++pools_}; }
  void release_pool(int device, PoolId pool) override { on(device).drop_pool(pool); }

  Bytes occupied(const Block& block) const override {
    return devices_.at(block.device).size_at(block.address);
  }
  Sharing sharing() const override { return Sharing::kNever; }

  Counts counts() override {
    Counts counts{.releases = releases_, .pages = rules_.expandable};
    for (const auto& [index, device] : devices_) counts.flushes += device.flushes();
    return counts;
  }

 private:
  TorchDevice& on(int device) {
    return devices_.try_emplace(device, machine_, device, rules_, limit_).first->second;
  }

  ReplayMachine& machine_;
  const TorchRules rules_;
  const Bytes limit_;
  std::map<int, TorchDevice> devices_;
  std::uint64_t pools_ = 0;
  std::uint64_t releases_ = 0;
};

}  // namespace

AllocatorFactory torch_model(PeerSettings& settings, bool expandable) {
  return [rules = TorchRules(settings, expandable)](ReplayMachine& machine, Bytes limit) {
    return std::make_unique<TorchModel>(machine, rules, limit);
  };
}

}  // namespace tally
