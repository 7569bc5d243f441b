#include "allocator/memory/host_copies.h"

#include <algorithm>
#include <iterator>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

/// Blocks share an allocation up to this size, as pinning has a high cost for each call.
constexpr Bytes kChunk = 256 * kMiB;

// The opening words are PyTorch's, which training libraries look for.
[[noreturn]] void lack_host_memory(Bytes needed, std::string_view cause) {
  throw Error(Errc::kOutOfMemory, "CPU out of memory. Keeping the contents through a pause takes ",
              format_bytes(needed), " of pinned host memory, but ", cause,
              ". Nothing was paused. A pause that drops the contents takes little");
}

}  // namespace

void HostCopies::make_room(const std::vector<Span>& blocks) {
  Bytes needed = 0;
  for (const Span& block : blocks) needed += block.size();
  if (needed == 0) return;
  const Bytes available = driver_.transact([this] { return driver_.backend.available_on_host(); });
  if (needed > available)
    lack_host_memory(needed, concat("only ", format_bytes(available), " is available"));

  for (auto next = blocks.begin(); next != blocks.end();) {
    auto end = std::next(next);
    Bytes size = next->size();
    for (; end != blocks.end() && size + end->size() <= kChunk; ++end) size += end->size();
    Chunk& chunk = chunks_.emplace_back();
    const auto pin = [&] { chunk.base = driver_.backend.allocate_pinned(device_, size); };
    if (const auto cause = driver_.transact([&] { return runs_out(pin); }))
      lack_host_memory(needed, *cause);
    for (Address host = chunk.base; next != end; host += next++->size()) {
      new_copies_[next->from] = {host, next->size(), &chunk};
      ++chunk.copies;
    }
  }
}

HostCopies::Copies::iterator HostCopies::first_in(Copies& copies, Span span) {
  const auto after = copies.upper_bound(span.from);
  if (after == copies.begin()) return after;
  const auto before = std::prev(after);
  return before->first + before->second.size > span.from ? before : after;
}

void HostCopies::queue(const DevicePass& pass, Span span, Direction direction) {
  const bool saving = direction == Direction::kToPinned;
  Copies& copies = saving ? new_copies_ : copies_;
  for (auto it = first_in(copies, span); it != copies.end() && it->first < span.to; ++it) {
    const auto& [block, copy] = *it;
    const Address from = std::max(block, span.from);
    const Bytes size = std::min(block + copy.size, span.to) - from;
    const Address host = copy.host + (from - block);
    queued_ = true;
    driver_.transact([&] {
      driver_.backend.copy(pass, device_, saving ? host : from, saving ? from : host, size,
                           direction);
    });
  }
}

void HostCopies::wait(const DevicePass& pass) {
  if (queued_) driver_.transact([&] { driver_.backend.synchronize(pass, device_); });
  queued_ = false;
}

void HostCopies::drop_new() noexcept {
  for (const auto& [block, copy] : new_copies_) --copy.chunk->copies;
  new_copies_.clear();
}

void HostCopies::forget(Span span) {
  if (span.size() == 0) return;
  for (auto it = first_in(copies_, span); it != copies_.end() && it->first < span.to;) {
    auto& [block, copy] = *it;
    if (const Address end = block + copy.size; end > span.to) {
      copies_[span.to] = {copy.host + (span.to - block), end - span.to, copy.chunk};
      ++copy.chunk->copies;
    }
    if (block < span.from) {
      copy.size = span.from - block;
      ++it;
    } else {
      --copy.chunk->copies;
      it = copies_.erase(it);
    }
  }
}

void HostCopies::free_unused(const DevicePass& pass) {
  if (!attempt([&]() TALLY_REQUIRES(device_lock) { wait(pass); })) return;
  chunks_.remove_if([&](const Chunk& it) TALLY_REQUIRES(device_lock) {
    const auto call = [&] { driver_.backend.free_pinned(pass, device_, it.base); };
    return it.base == 0 || (it.copies == 0 && driver_.transact([&] { return attempt(call); }));
  });
}

}  // namespace tally
