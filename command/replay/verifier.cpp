#include "command/replay/verifier.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

constexpr Bytes kStaging = 32 * kMiB;
constexpr Bytes kEnd = 32 * kKiB;
constexpr Bytes kStride = 2 * kMiB;
constexpr Bytes kSample = 512;

/// Never 0, which is what fresh memory holds.
std::uint32_t pattern(const Verifier::Block& block) {
  return (block.number + 1) * 0x9E3779B1U;
}

template <typename Visit>
void for_each_span(const Verifier::Block& block, Visit visit) {
  const Bytes size = round_up(block.size, sizeof(std::uint32_t));
  if (size <= 2 * kEnd) {
    if (size > 0) visit(block.address, size);
    return;
  }
  const Address tail = block.address + size - kEnd;
  visit(block.address, kEnd);
  for (Address at = round_up(block.address + kEnd, kStride); at < tail; at += kStride)
    visit(at, kSample);
  visit(tail, kEnd);
}

}  // namespace

Verifier::Verifier(Backend& backend, Executor& executor)
    : backend_(backend), executor_(executor), staging_(backend.allocate_pinned(0, kStaging)) {}

Verifier::~Verifier() {
  attempt([this] { check(); });
  attempt([this] { backend_.free_pinned(backend_.demand_pass(0), 0, staging_); });
}

void Verifier::write(const Block& block) {
  for_each_span(block, [&](Address from, Bytes size) {
    executor_.fill(block.device, block.stream, from, size, pattern(block));
  });
}

void Verifier::read_back(const Block& block) {
  for_each_span(block, [&](Address from, Bytes size) {
    if (staged_ + size > kStaging) check();
    executor_.copy_out(block.device, block.stream, from, size, staging_ + staged_);
    reads_.push_back({block, from, size});
    staged_ += size;
  });
  ++blocks_read_;
}

void Verifier::check() {
  const std::vector<Read> reads = std::exchange(reads_, {});
  staged_ = 0;
  std::set<std::pair<int, Stream>> streams;
  for (const Read& read : reads) streams.emplace(read.block.device, read.block.stream);
  for (const auto& [device, stream] : streams) executor_.synchronize(device, stream);

  const auto* next = reinterpret_cast<const std::uint32_t*>(staging_);
  for (const Read& read : reads) {
    const std::span words(next, read.size / sizeof *next);
    next += words.size();
    const auto wrong =
        std::ranges::find_if(words, [&](auto word) { return word != pattern(read.block); });
    if (wrong == words.end()) continue;
    const Bytes offset =
        read.from - read.block.address + static_cast<Bytes>(wrong - words.begin()) * sizeof *next;
    throw Corruption(concat("allocation number ", read.block.number + 1, ", of ", read.block.size,
                            " bytes, was overwritten at offset ", offset));
  }
}

}  // namespace tally
