#include "tests/model/witness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

namespace tally::test {

bool Witness::Memory::shares_bytes_with(const std::vector<Span>& other) const {
  return std::ranges::any_of(physical, [&](const Span& mine) {
    return std::ranges::any_of(other, [&](const Span& theirs) { return mine.overlaps(theirs); });
  });
}

Witness::Memory Witness::resolve(Address address, Bytes size) const {
  Memory memory{{address, address + size}};
  for (Address at = address; at < address + size;) {
    const auto after = backing_.upper_bound(at);
    const auto entry = after == backing_.begin() ? backing_.end() : std::prev(after);
    if (entry == backing_.end() || entry->first + entry->second.size <= at ||
        !entry->second.granted) {
      ADD_FAILURE() << "a block has addresses with no accessible memory behind them";
      break;
    }
    const auto& [base, backing] = *entry;
    const Address end = std::min(address + size, base + backing.size);
    const Span bytes{backing.physical + (at - base), backing.physical + (end - base)};
    EXPECT_FALSE(memory.shares_bytes_with({bytes})) << "a block has the same page twice";
    if (!memory.physical.empty() && memory.physical.back().to == bytes.from) {
      memory.physical.back().to = bytes.to;
    } else {
      memory.physical.push_back(bytes);
    }
    at = end;
  }
  return memory;
}

void Witness::block_given(Address address, Bytes size, StreamId stream) {
  Memory memory = resolve(address, size);
  for (const auto& [start, other] : live_) {
    EXPECT_FALSE(other.addresses.overlaps(memory.addresses)) << "two live blocks share an address";
    EXPECT_FALSE(other.shares_bytes_with(memory.physical))
        << "two live blocks share a physical byte";
  }
  for (const Work& work : work_) {
    if (work.ordered.contains(stream) || !work.memory.shares_bytes_with(memory.physical)) continue;
    EXPECT_TRUE(work.finished()) << "memory was reused before its work ended";
  }
  for (const Kept& kept : kept_) {
    EXPECT_TRUE(kept.reusable || !kept.addresses.overlaps(memory.addresses))
        << "a block freed in a capture was reused before the capture ended";
  }
  live_[address] = std::move(memory);
}

void Witness::block_freed(Address address) {
  live_.erase(address);
}

void Witness::work_queued(Address address, std::set<StreamId> ordered, Rig::Ticket ticket) {
  work_.push_back({live_.at(address), std::move(ordered), std::move(ticket)});
}

void Witness::keep(int keeper, Address address, Bytes size, bool reusable) {
  kept_.push_back({keeper, {address, address + size}, reusable});
}

void Witness::let_go(int keeper) {
  kept_.remove_if([keeper](const Kept& kept) { return kept.keeper == keeper; });
}

void Witness::forget_finished_work() {
  work_.remove_if([](const Work& work) { return work.finished(); });
}

void Witness::expect_unused(Span addresses) {
  for (const auto& [start, memory] : live_) {
    EXPECT_FALSE(memory.addresses.overlaps(addresses)) << "a live block lost its memory";
  }
  for (const Work& work : work_) {
    EXPECT_TRUE(!work.memory.addresses.overlaps(addresses) || work.finished())
        << "memory was unmapped before its work ended";
  }
  for (const Kept& kept : kept_) {
    EXPECT_FALSE(kept.addresses.overlaps(addresses)) << "memory that had to stay was unmapped";
  }
}

void Witness::before(Call call) {
  if (!std::bernoulli_distribution(failure_rate)(random_)) return;
  ++failures;
  const bool full = (call == Call::kCreate || call == Call::kMalloc) && random_() % 2 == 0;
  throw Error(full ? Errc::kOutOfMemory : Errc::kDriver, "injected failure");
}

void Witness::pause(Nanos duration) {
  now_ += duration * 50;
  if (random_() % 16 == 0) rig_.finish_all();
}

std::uint64_t Witness::new_physical(Bytes size) {
  return std::exchange(next_physical_, next_physical_ + size);
}

Address Witness::allocate_segment(int device, Bytes size) {
  const Address base = MeteredBackend::allocate_segment(device, size);
  backing_[base] = {size, new_physical(size), true};
  return base;
}

void Witness::free_segment(int device, Address base) {
  expect_unused({base, base + backing_.at(base).size});
  MeteredBackend::free_segment(device, base);
  backing_.erase(base);
}

Address Witness::allocate_pinned(int device, Bytes size) {
  const Address base = MeteredBackend::allocate_pinned(device, size);
  backing_[base] = {size, new_physical(size), true};
  pinned_held_ += size;
  return base;
}

void Witness::free_pinned(int device, Address base) {
  expect_unused({base, base + backing_.at(base).size});
  MeteredBackend::free_pinned(device, base);
  pinned_held_ -= backing_.extract(base).mapped().size;
}

Address Witness::reserve(int device, Bytes size) {
  const Address base = MeteredBackend::reserve(device, size);
  ++reservations_;
  return base;
}

void Witness::unreserve(int device, Address base, Bytes size) {
  MeteredBackend::unreserve(device, base, size);
  --reservations_;
}

PageHandle Witness::create_page(int device, Bytes size) {
  const PageHandle page = MeteredBackend::create_page(device, size);
  const std::uint64_t physical = new_physical(size);
  pages_[page] = {physical, physical + size};
  return page;
}

void Witness::release_page(int device, PageHandle page) {
  for (const auto& [address, backing] : backing_) {
    EXPECT_NE(backing.physical, pages_.at(page).from) << "a page was released while mapped";
  }
  MeteredBackend::release_page(device, page);
  pages_.erase(page);
}

void Witness::map(int device, Address address, Bytes size, PageHandle page) {
  for (const auto& [start, memory] : live_) {
    EXPECT_FALSE(memory.shares_bytes_with({pages_.at(page)})) << "a live block's page was moved";
  }
  MeteredBackend::map(device, address, size, page);
  backing_[address] = {size, pages_.at(page).from};
}

void Witness::grant(int device, Address address, Bytes size, std::span<const int> accessors) {
  MeteredBackend::grant(device, address, size, accessors);
  for (Address at = address; at < address + size; at += backing_.at(at).size) {
    backing_.at(at).granted = true;
  }
}

void Witness::unmap(int device, Address address, Bytes size, PageHandle page) {
  expect_unused({address, address + size});
  MeteredBackend::unmap(device, address, size, page);
  backing_.erase(address);
}

}  // namespace tally::test
