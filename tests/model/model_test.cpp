// Plays seeded random jobs against the allocator, with a Witness checking every step.
// TALLY_MODEL_SEED=N replays one seed; TALLY_MODEL_SEEDS=N runs more than the usual number.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <tuple>

#include "accounting/text.h"
#include "allocator/allocator.h"
#include "tests/model/witness.h"

namespace tally::test {
namespace {

constexpr Bytes kMemory = 640 * kMiB;
constexpr int kSteps = 2500;
constexpr int kCaptureKeeper = -1;

/// What the jobs have really exercised, so that a test cannot pass by doing nothing.
struct Coverage {
  Tally tally;
  std::uint64_t failures = 0;
  std::uint64_t captures = 0;
  std::uint64_t placed = 0;  ///< At an address that was asked for.
};

class Job {
 public:
  Job(const std::string& rig, const std::string& mode, std::uint32_t seed)
      : random_(seed),
        rig_(make_rig(rig, kMemory)),
        witness_(std::make_shared<Witness>(*rig_, seed)) {
    durable_ = chance(0.4);
    allocator_.emplace(witness_, Settings{}.with(concat("mode=", mode, ",limit=", limit_,
                                                        durable_ ? ",streams=durable" : "")));
    for (int device = 0; device < (rig_->is_gpu() ? 2 : 1); ++device) {
      streams_.push_back({device, Stream::kDefault, next_id_++});
      for (int i = 0; rig_->is_gpu() && i < 3 - 2 * device; ++i) add_stream(device);
    }
    if (rig_->is_gpu()) {
      allocator_->enable_peer(device_of(1), device_of(0));
      allocator_->enable_peer(device_of(0), device_of(1));
    }
    failure_rate_ = chance(0.6) ? 0.01 : 0;
  }

  void run(Coverage& coverage) {
    for (int step = 0; step < kSteps && !testing::Test::HasFailure(); ++step) {
      SCOPED_TRACE(concat("step ", step));
      witness_->failure_rate = failure_rate_;
      act();
      witness_->failure_rate = 0;
      check_ledger();
      rig_->verify();
      if (step % 16 == 0) allocator_->validate();
    }
    if (testing::Test::HasFailure()) return;
    wind_up();
    coverage.tally += allocator_->ledger().snapshot().sum();
    coverage.failures += witness_->failures;
    coverage.captures += captures_;
    coverage.placed += placed_;
    allocator_.reset();
    rig_->verify();
    rig_->verify_returned();
  }

 private:
  struct JobStream {
    int device = 0;
    Stream handle = Stream::kDefault;
    Witness::StreamId id = 0;
  };

  struct Block {
    Address address = 0;
    Bytes size = 0;
    Device device;
    JobStream stream;
    PoolId pool = PoolId::kNone;
    std::optional<std::uint8_t> pattern;
    std::set<Witness::StreamId> recorded;
  };

  struct Capture {
    JobStream stream;
    bool announced = false;
    bool expected = false;  // announced in the way that needs no word of its end
  };

  void act() {
    const std::uint64_t roll = below(1000);
    if (roll < 380 && blocks_.size() < 70) return allocate();
    if (roll < 740) return free_any();
    if (roll < 800) return use_on_another_stream();
    if (roll < 900) return make_progress();
    if (roll < 920) return capture_ ? end_capture() : begin_capture();
    if (roll < 945) return replace_stream();
    if (roll < 960) return toggle_pool();
    if (roll < 975) return toggle_registration();
    if (roll < 982) return tolerating_failure([this] { allocator_->release(); });
    if (roll < 990) return free_wrongly();
    reconfigure();
  }

  void allocate() {
    const JobStream stream = capture_ && chance(0.3) ? capture_->stream : pick(streams_);
    Request request{random_size(), device_of(stream.device), stream.handle};
    if (chance(0.08)) request.alignment = Bytes{1} << below(26);
    const bool pinned = rig_->is_gpu() && stream.device == 0 && !capturing(stream) && chance(0.05);
    if (pinned) {
      request.device = kPinnedHost;
      request.size = 1 + request.size % (4 * kMiB);
      rig_->ticket(0, Stream::kDefault);  // makes device 0 the current one
    } else if (stream.device == 0 && !pools_.empty() && chance(capturing(stream) ? 0.9 : 0.1)) {
      request.pool = pick(pools_);
    }
    if (!pinned && chance(0.005)) promised_.insert(stream.id);
    if (!pinned && promised_.contains(stream.id)) request.lifetime = Lifetime::kDurable;
    if (chance(0.05)) request.address = last_freed_;

    const Bytes reserved = figures(request.device).reserved;
    Block block{0, request.size, request.device, stream, request.pool};
    try {
      tolerating_failure([&] { block.address = allocator_->allocate(request); });
    } catch (const Error& error) {
      const bool refused = capturing(stream) && request.pool == PoolId::kNone;
      if (request.address != 0 && error.code() == Errc::kInvalidArgument) return;
      EXPECT_EQ(error.code(), refused ? Errc::kCapturing : Errc::kOutOfMemory) << error.what();
    }
    if (block.address == 0) return;
    if (request.lifetime == Lifetime::kDurable) known_durable_.insert(stream.id);
    if (request.address != 0) {
      EXPECT_EQ(block.address, request.address);
      ++placed_;
    }

    EXPECT_TRUE(!capturing(stream) || request.pool != PoolId::kNone);
    EXPECT_EQ(block.address % std::max(request.alignment, unit()), 0);
    EXPECT_LE(figures(request.device).reserved, std::max(limit_, reserved));
    witness_->block_given(block.address, block.size, pinned ? -1 : stream.id);
    if (block.pool != PoolId::kNone)
      witness_->keep(keeper(block.pool), block.address, block.size, true);
    Tally& expected = expected_[block.device];
    expected.requested += block.size;
    expected.allocated += rounded(block.size);
    expected.allocated_ever += rounded(block.size);
    expected.peak_requested = std::max(expected.peak_requested, expected.requested);
    ++expected.allocations;

    if (!capturing(stream)) {
      block.pattern = static_cast<std::uint8_t>(1 + below(255));
      rig_->touch(stream.device, stream.handle, block.address, block.size);
      visit_pattern(block, stream, &Rig::fill);
    }
    blocks_.push_back(block);
  }

  /// Writes or reads the pattern, at both ends of the block and in each of its pages.
  void visit_pattern(const Block& block, const JobStream& stream, decltype(&Rig::fill) kernel,
                     std::optional<Witness::StreamId> also_ordered = {}) {
    const Bytes piece = std::min<Bytes>(block.size, 64);
    for (Bytes offset = 0; offset < block.size + 2 * kMiB; offset += 2 * kMiB) {
      const Address at = block.address + std::min(offset, block.size - piece);
      ((*rig_).*kernel)(stream.device, stream.handle, at, piece, *block.pattern);
    }
    witness_->work_queued(block.address, {stream.id, also_ordered.value_or(stream.id)},
                          rig_->ticket(stream.device, stream.handle));
  }

  void order(const JobStream& waiter, const JobStream& stream) {
    rig_->order(waiter.device, waiter.handle, stream.device, stream.handle);
  }

  bool can_read(const Block& block, const JobStream& stream) const {
    return block.pattern && !capturing(stream) && !capturing(block.stream);
  }

  void use_on_another_stream() {
    if (blocks_.empty()) return;
    Block& block = pick(blocks_);
    const JobStream stream = pick(streams_);
    if (!can_read(block, stream)) return;
    order(stream, block.stream);
    visit_pattern(block, stream, &Rig::check);
    allocator_->record_stream(block.address + below(block.size), stream.handle, stream.device);
    block.recorded.insert(stream.id);
  }

  void free_any() {
    if (!blocks_.empty()) free(below(blocks_.size()));
  }

  void free(std::size_t index) {
    const Block block = blocks_[index];
    blocks_.erase(blocks_.begin() + static_cast<std::ptrdiff_t>(index));
    const JobStream own = block.stream;
    const JobStream other = pick(streams_);
    const bool use_other = other.device == own.device && block.device != kPinnedHost &&
                           can_read(block, other) && chance(0.3);
    // As PyTorch programs do: a last use on a side stream with no record_stream, and a wait for
    // that stream only after the free. The fence alone keeps a third stream away.
    const bool unrecorded =
        use_other && block.pool == PoolId::kNone && is_durable(other) && chance(0.6);
    if (can_read(block, own)) visit_pattern(block, own, &Rig::check);
    if (use_other) {
      order(other, own);
      // Only the stand-in can order two streams; elsewhere the job waits for the first.
      if (!unrecorded && !rig_->has_memory()) rig_->finish(own.device, own.handle);
      visit_pattern(block, other, &Rig::check, unrecorded ? std::optional(own.id) : std::nullopt);
    }

    witness_->block_freed(block.address);
    if (capture_ && block.pool == PoolId::kNone &&
        block.device == device_of(capture_->stream.device) &&
        (capture_->announced || capturing(own))) {
      witness_->keep(kCaptureKeeper, block.address, block.size, false);
    }
    std::optional<Stream> on;
    if (use_other && !unrecorded) on = other.handle;
    if (!on && block.device != kPinnedHost && chance(0.5)) on = own.handle;
    allocator_->deallocate(block.address, on);
    if (unrecorded) order(own, other);

    Tally& expected = expected_[block.device];
    expected.requested -= block.size;
    expected.allocated -= rounded(block.size);
    expected.freed_ever += rounded(block.size);
    ++expected.frees;
    last_freed_ = block.address;
  }

  void free_wrongly() {
    const Address address =
        blocks_.empty() || chance(0.5) ? last_freed_ : pick(blocks_).address + 1;
    if (address == 0 || std::ranges::count(blocks_, address, &Block::address) > 0) return;
    EXPECT_THROW(allocator_->deallocate(address), Error);
  }

  void make_progress() {
    const JobStream stream = pick(streams_);
    if (chance(0.15)) {
      rig_->finish_all();
    } else {
      rig_->finish(stream.device, stream.handle);
    }
    witness_->forget_finished_work();
  }

  void begin_capture() {
    const JobStream stream = pick(streams_);
    if (stream.handle == Stream::kDefault) return;
    witness_->failure_rate = 0;
    capture_ = {stream, chance(0.6)};
    capture_->expected = capture_->announced && is_durable(stream) && chance(0.5);
    if (capture_->expected) {
      allocator_->expect_capture(device_of(stream.device), stream.handle, Lifetime::kDurable);
    } else if (capture_->announced) {
      allocator_->begin_capture(device_of(stream.device), stream.handle);
    }
    rig_->begin_capture(stream.device, stream.handle);
    ++captures_;
  }

  void end_capture() {
    const Capture capture = *std::exchange(capture_, std::nullopt);
    rig_->end_capture(capture.stream.device, capture.stream.handle);
    witness_->let_go(kCaptureKeeper);
    const Device device = device_of(capture.stream.device);
    if (capture.expected && chance(0.5)) allocator_->end_expected_captures(device);
    if (capture.announced && !capture.expected)
      allocator_->end_capture(device, capture.stream.handle);
  }

  /// Shows a stream to every cache once more, with a working driver, so that none holds it in debt.
  void present(const JobStream& stream) {
    witness_->failure_rate = 0;
    for (const Device device : {device_of(0), device_of(1), kPinnedHost}) {
      if (!expected_.contains(device) && device != device_of(stream.device)) continue;
      allocator_->configure("limit=off");
      Address probe = 0;
      attempt([&] {
        probe = allocator_->allocate(
            {1, device, device == device_of(stream.device) ? stream.handle : Stream::kDefault});
      });
      allocator_->configure(concat("limit=", limit_));
      if (probe == 0) {
        stranded_ = true;
        continue;
      }
      allocator_->record_stream(probe, stream.handle, stream.device);
      allocator_->deallocate(probe);
      Tally& expected = expected_[device];
      expected.peak_requested = std::max(expected.peak_requested, expected.requested + 1);
      expected.allocated_ever += unit();
      expected.freed_ever += unit();
      ++expected.allocations;
      ++expected.frees;
    }
  }

  void add_stream(int device) {
    streams_.push_back({device, rig_->create_stream(device), next_id_++});
    present(streams_.back());
  }

  /// Destroys a stream with its work still queued. The next one gets the same handle.
  void replace_stream() {
    const std::size_t index = below(streams_.size());
    const JobStream stream = streams_[index];
    if (capture_ || is_durable(stream) || promised_.contains(stream.id)) return;
    for (std::size_t i = blocks_.size(); i-- > 0;) {
      if (blocks_[i].stream.id == stream.id || blocks_[i].recorded.contains(stream.id)) free(i);
    }
    stranded_ = false;
    present(stream);
    if (stranded_) return;
    streams_.erase(streams_.begin() + static_cast<std::ptrdiff_t>(index));
    rig_->destroy_stream(stream.device, stream.handle);
    add_stream(stream.device);
  }

  void toggle_pool() {
    if (pools_.size() < 2) return pools_.push_back(allocator_->create_pool(device_of(0)));
    if (!capture_) drop_pool();
  }

  void drop_pool() {
    const PoolId pool = pools_.front();
    pools_.erase(pools_.begin());
    witness_->let_go(keeper(pool));
    allocator_->release_pool(device_of(0), pool);
  }

  void toggle_registration() {
    if (registered_ != 0) {
      witness_->let_go(0);
      allocator_->end_registration(std::exchange(registered_, 0));
    } else if (!blocks_.empty()) {
      const Block& block = pick(blocks_);
      allocator_->begin_registration(registered_ = block.address);
      witness_->keep(0, block.address, block.size, true);
    }
  }

  void reconfigure() {
    limit_ = chance(0.6) ? kMemory : 100 * kMiB + below(kMemory - 100 * kMiB);
    const auto one_of = [this](std::vector<const char*> words) { return pick(words); };
    allocator_->configure(concat(
        "limit=", limit_, ",moves=", one_of({"on", "on", "completed", "off"}),
        ",release_threshold=", one_of({"off", "auto", "150MiB", "1GiB"}),
        ",release_policy=", one_of({"strict", "adaptive"}), ",trim=", one_of({"on", "off"})));
    witness_->pause(std::chrono::milliseconds(capture_ ? 0 : below(400)));
  }

  void check_ledger() {
    const Snapshot snapshot = allocator_->ledger().snapshot();
    for (const auto& [device, expected] : expected_) {
      const auto counts = [](const Tally& it) {
        return std::tuple(it.requested, it.allocated, it.peak_requested, it.allocated_ever,
                          it.freed_ever, it.allocations, it.frees);
      };
      EXPECT_EQ(counts(snapshot.sum(device)), counts(expected));
    }
    EXPECT_EQ(snapshot.sum(witness_->type()).reserved, witness_->meter().held);
    EXPECT_EQ(snapshot.sum(kPinnedHost).reserved, witness_->pinned_held());
  }

  void wind_up() {
    if (capture_) end_capture();
    if (registered_ != 0) toggle_registration();
    while (!blocks_.empty()) free(0);
    while (!pools_.empty()) drop_pool();
    for (int round = 0; round < 2 && rig_->is_gpu(); ++round) {
      for (const JobStream& stream : streams_) present(stream);
      allocator_->release();
    }
    allocator_->release();
    check_ledger();
    allocator_->validate();
    const Tally tally = allocator_->ledger().snapshot().sum();
    EXPECT_EQ(tally.pending, 0);
    EXPECT_EQ(tally.reserved, 0);
    EXPECT_TRUE(witness_->everything_returned());
    rig_->finish_all();
    witness_->forget_finished_work();
  }

  /// Lets a driver error through only if one was injected.
  template <typename Call>
  void tolerating_failure(Call call) {
    const std::uint64_t failures = witness_->failures;
    try {
      call();
    } catch (const Error& error) {
      if (error.code() != Errc::kDriver || witness_->failures == failures) throw;
    }
  }

  Bytes random_size() {
    if (chance(0.25)) return (1 + below(12)) * 2 * kMiB;
    return 1 + below(Bytes{1} << (chance(0.4) ? 6 + below(14) : 21 + below(7)));
  }

  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  bool chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  template <typename Item>
  Item& pick(std::vector<Item>& items) {
    return items[below(items.size())];
  }

  bool capturing(const JobStream& stream) const {
    return capture_ && capture_->stream.id == stream.id;
  }
  bool is_durable(const JobStream& stream) const {
    return durable_ || stream.handle == Stream::kDefault || known_durable_.contains(stream.id);
  }
  Device device_of(int index) const { return {witness_->type(), index}; }
  Tally figures(Device device) { return allocator_->ledger().snapshot().sum(device); }
  Bytes unit() const { return rig_->is_gpu() ? 512 : 64; }
  Bytes rounded(Bytes size) const { return (size + unit() - 1) / unit() * unit(); }
  static int keeper(PoolId pool) { return static_cast<int>(pool); }

  std::mt19937_64 random_;
  std::unique_ptr<Rig> rig_;
  std::shared_ptr<Witness> witness_;
  std::optional<Allocator> allocator_;
  bool durable_ = false;
  std::set<Witness::StreamId> promised_;  // never to be destroyed
  std::set<Witness::StreamId> known_durable_;
  std::uint64_t placed_ = 0;
  bool stranded_ = false;
  double failure_rate_ = 0;
  Bytes limit_ = kMemory;
  Witness::StreamId next_id_ = 0;
  std::vector<JobStream> streams_;
  std::vector<Block> blocks_;
  std::vector<PoolId> pools_;
  std::optional<Capture> capture_;
  std::uint64_t captures_ = 0;
  Address registered_ = 0;
  Address last_freed_ = 0;
  std::map<Device, Tally> expected_;
};

std::optional<std::uint32_t> from_environment(const char* name) {
  const char* const value = std::getenv(name);
  return parse_number<std::uint32_t>(value != nullptr ? value : "");
}

using Model = testing::TestWithParam<std::tuple<std::string, std::string>>;

TEST_P(Model, RandomJobsNeverShareLoseOrLeakMemory) {
  const auto& [rig, mode] = GetParam();
  const auto only = from_environment("TALLY_MODEL_SEED");
  const std::uint32_t last = only.value_or(from_environment("TALLY_MODEL_SEEDS").value_or(24));
  Coverage coverage;
  for (std::uint32_t seed = only.value_or(1); seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("TALLY_MODEL_SEED=", seed));
    Job(rig, mode, seed).run(coverage);
  }
  if (only || HasFailure()) return;
  EXPECT_GT(coverage.failures, 0);
  EXPECT_GT(coverage.placed, 0);
  EXPECT_GT(coverage.tally.releases, 0);
  EXPECT_GT(coverage.tally.out_of_memory_errors, 0);
  EXPECT_EQ(coverage.tally.pages_moved > 0, mode == "pages");
  EXPECT_EQ(coverage.captures > 0 && coverage.tally.releases_deferred > 0, rig != "cpu");
}

INSTANTIATE_TEST_SUITE_P(EachBackEnd, Model,
                         testing::Combine(testing::ValuesIn(rig_names()),
                                          testing::Values("pages", "segments")),
                         [](const auto& it) {
                           return std::get<0>(it.param) + "_" + std::get<1>(it.param);
                         });

}  // namespace
}  // namespace tally::test
