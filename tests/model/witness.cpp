// Two addresses share a byte only through a page that is mapped at both, and a mapping may not go
// while a block or its work is there. So all is kept by address, and looked up under each alias.
#include "tests/model/witness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace tally::test {

Witness::Witness(Rig& rig, std::uint32_t seed)
    : MeteredBackend(rig.backend()),
      rig_(rig),
      real_sharing_(rig.backend()->sharing()),
      dice_(std::uint64_t{seed} << 32) {}

template <typename Visit>
void Witness::for_each_piece(Span addresses, Visit visit) const {
  auto entry = mappings_.upper_bound(addresses.from);
  if (entry != mappings_.begin()) --entry;
  for (Address at = addresses.from; at < addresses.to; ++entry) {
    ASSERT_TRUE(entry != mappings_.end() && at - entry->first < entry->second.size &&
                entry->second.granted)
        << "a block has addresses with no accessible memory behind them";
    const auto& [base, mapping] = *entry;
    const Address end = std::min(addresses.to, base + mapping.size);
    visit(base, mapping, Span{at, end});
    at = end;
  }
}

bool Witness::any_live(Span addresses) const {
  const auto after = live_.lower_bound(addresses.to);
  return after != live_.begin() && std::prev(after)->second > addresses.from;
}

void Witness::expect_reusable(Span addresses, StreamId stream) const {
  for (const Work& work : work_) {
    if (!work.addresses.overlaps(addresses) || std::ranges::count(work.ordered, stream) > 0)
      continue;
    EXPECT_TRUE(work.finished()) << "memory was reused before its work ended";
  }
}

void Witness::block_given(Address address, Bytes size, StreamId stream, bool in_capture) {
  const Guard guard(mutex_);
  const Span block{address, address + size};
  EXPECT_FALSE(any_live(block)) << "two live blocks share an address";
  live_[address] = block.to;
  expect_reusable(block, stream);
  for_each_piece(block, [&](Address base, const Mapping& mapping, Span piece) {
    if (mapping.page == nullptr) return;
    for (const Address other : mapping.page->addresses) {
      if (other == base) continue;
      const Span alias{piece.from - base + other, piece.to - base + other};
      EXPECT_FALSE(any_live(alias)) << "a physical byte is live at two addresses";
      expect_reusable(alias, stream);
    }
  });
  EXPECT_TRUE(std::ranges::none_of(kept_, [&](const Kept& it) {
    return !it.reusable && !in_capture && it.addresses.overlaps(block);
  })) << "a block freed in a capture was reused before the capture ended";
}

void Witness::block_freed(Address address) {
  const Guard guard(mutex_);
  live_.erase(address);
}

void Witness::work_queued(Address address, Bytes size, std::array<StreamId, 2> ordered,
                          Rig::Ticket ticket) {
  const Guard guard(mutex_);
  work_.push_back({{address, address + size}, ordered, std::move(ticket)});
}

void Witness::forget_finished_work() {
  const Guard guard(mutex_);
  std::erase_if(work_, [](const Work& work) { return work.finished(); });
}

void Witness::keep(std::int64_t keeper, Address address, Bytes size, bool reusable) {
  const Guard guard(mutex_);
  kept_.push_back({keeper, {address, address + size}, reusable});
}

void Witness::let_go(std::int64_t keeper) {
  const Guard guard(mutex_);
  std::erase_if(kept_, [keeper](const Kept& kept) { return kept.keeper == keeper; });
}

std::vector<Witness::Physical> Witness::physical(Address address, Bytes size) const {
  const Guard guard(mutex_);
  std::vector<Physical> pieces;
  for_each_piece({address, address + size}, [&](Address base, const Mapping& mapping, Span piece) {
    pieces.emplace_back(mapping.number, piece.from - base);
  });
  return pieces;
}

bool Witness::any_mapped(Address address, Bytes size) const {
  const Guard guard(mutex_);
  const auto after = mappings_.lower_bound(address + size);
  return after != mappings_.begin() &&
         std::prev(after)->first + std::prev(after)->second.size > address;
}

void Witness::expect_all_mapped() const {
  const Guard guard(mutex_);
  const auto nothing = [](Address, const Mapping&, Span) {};
  for (const auto& [from, to] : live_) for_each_piece({from, to}, nothing);
  for (const Kept& it : kept_) for_each_piece(it.addresses, nothing);
}

Bytes Witness::held(Device device) const {
  const Guard guard(mutex_);
  return held_.contains(device) ? held_.at(device) : 0;
}

Witness::Holdings Witness::holdings() const {
  const Guard guard(mutex_);
  return {addresses_, mappings_.size(), pages_.size(), events_};
}

void Witness::expect_unused(Span addresses) const {
  EXPECT_TRUE(std::ranges::all_of(work_, [&](const Work& it) {
    return !it.addresses.overlaps(addresses) || it.finished();
  })) << "memory was unmapped before its work ended";
  if (relocating) return;
  EXPECT_FALSE(any_live(addresses)) << "a live block lost its memory";
  for (const Kept& it : kept_) {
    EXPECT_FALSE(it.addresses.overlaps(addresses))
        << "memory that had to stay for keeper " << it.keeper << " was unmapped";
  }
}

// Takes no lock, which would order the allocator's threads and hide their races.
bool Witness::one_in(std::uint64_t count) {
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::uint64_t roll = dice_.fetch_add(1, std::memory_order_relaxed);
  for (int round = 0; round < 3; ++round) roll = (roll ^ roll >> 31) * kOdd;
  return (roll >> 32) % count == 0;
}

void Witness::before(Call call) {
  if (!failing || !one_in(100)) return;
  ++failures;
  const bool full = (call == Call::kCreate || call == Call::kMalloc) && one_in(2);
  throw Error(full ? Errc::kOutOfMemory : Errc::kDriver, "injected failure");
}

Witness::Guard Witness::enter() {
  if (stalling && one_in(16)) std::this_thread::sleep_for(std::chrono::microseconds(1));
  return Guard(mutex_);
}

void Witness::sleep(Nanos duration) {
  now_.fetch_add(duration.count() * 50, std::memory_order_relaxed);
  if (one_in(16)) rig_.finish_all();
  if (stalling) std::this_thread::sleep_for(std::chrono::microseconds(1));
}

void Witness::gain(Device device, Bytes size) {
  EXPECT_LE(held_[device] += size, limit) << to_string(device) << " grew past its limit";
}

Address Witness::add_segment(Device device, Address base, Bytes size) {
  mappings_[base] = {size, ++last_number_, nullptr, true};
  addresses_ += size;
  gain(device, size);
  return base;
}

void Witness::remove_segment(Device device, Address base) {
  const Bytes size = mappings_.extract(base).mapped().size;
  addresses_ -= size;
  held_[device] -= size;
}

Address Witness::allocate_segment(int device, Bytes size) {
  const Guard guard = enter();
  return add_segment({type(), device}, MeteredBackend::allocate_segment(device, size), size);
}

void Witness::free_segment(const WaitPass& pass, int device, Address base) {
  const Guard guard = enter();
  expect_unused({base, base + mappings_.at(base).size});
  MeteredBackend::free_segment(pass, device, base);
  remove_segment({type(), device}, base);
}

Address Witness::allocate_pinned(int device, Bytes size) {
  const Guard guard = enter();
  const Address base = MeteredBackend::allocate_pinned(device, size);
  if (!relocating) return add_segment(kPinnedHost, base, size);
  addresses_ += host_copies_[base] = size;
  return base;
}

void Witness::free_pinned(const WaitPass& pass, int device, Address base) {
  const Guard guard = enter();
  if (host_copies_.contains(base)) {
    MeteredBackend::free_pinned(pass, device, base);
    addresses_ -= host_copies_.extract(base).mapped();
    return;
  }
  expect_unused({base, base + mappings_.at(base).size});
  MeteredBackend::free_pinned(pass, device, base);
  remove_segment(kPinnedHost, base);
}

Address Witness::reserve(int device, Bytes size) {
  const Guard guard = enter();
  const Address base = MeteredBackend::reserve(device, size);
  addresses_ += size;
  return base;
}

void Witness::unreserve(int device, Address base, Bytes size) {
  const Guard guard = enter();
  MeteredBackend::unreserve(device, base, size);
  addresses_ -= size;
}

PageHandle Witness::create_page(int device, Bytes size) {
  const Guard guard = enter();
  before(Call::kCreate);
  const PageHandle page = rig_.backend()->create_page(device, size);
  pages_[page] = {size, ++last_number_};
  gain({type(), device}, size);
  return page;
}

PageHandle Witness::create_host_page(int device, Bytes size) {
  const Guard guard = enter();
  before(Call::kCreate);
  const PageHandle page = rig_.backend()->create_host_page(device, size);
  pages_[page] = {size, ++last_number_, true};
  return page;
}

void Witness::release_page(int device, PageHandle page) {
  const Guard guard = enter();
  const Page& known = pages_.at(page);
  ASSERT_TRUE(known.addresses.empty()) << "a page was released while mapped";
  before(Call::kRelease);
  rig_.backend()->release_page(device, page);
  if (!known.uncounted) held_[{type(), device}] -= known.size;
  pages_.erase(page);
}

void Witness::map(int device, Address address, Bytes size, PageHandle page) {
  const Guard guard = enter();
  Page& known = pages_.at(page);
  for (const Address old : known.addresses) {
    EXPECT_FALSE(any_live({old, old + size})) << "a live block's page was moved";
    EXPECT_TRUE(std::ranges::none_of(kept_, [&](const Kept& it) {
      return it.addresses.overlaps({old, old + size});
    })) << "a page that had to stay was moved";
  }
  MeteredBackend::map(device, address, size, page);
  known.addresses.push_back(address);
  mappings_[address] = {size, known.number, &known};
}

void Witness::grant(int device, Address address, Bytes size, std::span<const int> accessors) {
  const Guard guard = enter();
  MeteredBackend::grant(device, address, size, accessors);
  for (auto it = mappings_.find(address); it != mappings_.end() && it->first < address + size; ++it)
    it->second.granted = true;
}

void Witness::unmap(int device, Address address, Bytes size, PageHandle page) {
  const Guard guard = enter();
  expect_unused({address, address + size});
  MeteredBackend::unmap(device, address, size, page);
  std::erase(pages_.at(page).addresses, address);
  mappings_.erase(address);
}

Event Witness::create_event(int device) {
  before(Call::kEventRecord);
  const Event event = MeteredBackend::create_event(device);
  ++events_;
  return event;
}

void Witness::destroy_event(int device, Event event) {
  MeteredBackend::destroy_event(device, event);
  --events_;
}

std::string Witness::export_segment(int device, Address base) {
  before(Call::kMap);
  return real_sharing_->export_segment(device, base);
}

// A driver refuses a process its own segment, so a job has none to open.
Address Witness::open_segment(int device, std::string_view handle) {
  return real_sharing_->open_segment(device, handle);
}

void Witness::close_segment(const WaitPass& pass, int device, Address base) {
  real_sharing_->close_segment(pass, device, base);
}

Descriptor Witness::export_page(int device, PageHandle page) {
  const Guard guard = enter();
  before(Call::kMap);
  Descriptor file = real_sharing_->export_page(device, page);
  exported_[file.number()] = {pages_.at(page).size, pages_.at(page).number, true};
  return file;
}

PageHandle Witness::import_page(int device, const Descriptor& file) {
  const Guard guard = enter();
  before(Call::kMap);
  const PageHandle page = real_sharing_->import_page(device, file);
  pages_[page] = exported_.at(file.number());
  return page;
}

}  // namespace tally::test
