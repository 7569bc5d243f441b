// The job as a whole: its threads, its choice of steps, its settings and its books.
#include "tests/model/job.h"

#include <gtest/gtest.h>

#include "allocator/peers.h"
#include "base/text.h"

namespace tally::test {

Job::Job(const Options& options)
    : options_(options),
      rig_(make_rig(options.rig, kMemory)),
      witness_(std::make_shared<Witness>(*rig_, options.seed)),
      random_(options.seed) {
  witness_->limit = kMemory;
  witness_->stalling = options.threads > 1;
  allocator_.emplace(witness_,
                     Settings{}.with(concat("mode=", options.mode, ",overflow=1,limit=", kMemory,
                                            options.durable_streams ? ",streams=durable" : "")),
                     Hosting{.simulated = true});

  for (int device = 0; device < (rig_->is_gpu() ? 2 : 1); ++device) {
    streams_.push_back({device, Stream::kDefault, next_id_++});
    for (int i = 0; rig_->is_gpu() && i < 3 - 2 * device; ++i) add_stream(device);
  }
  if (rig_->is_gpu()) {
    enable_peer(allocator(), device_of(1), device_of(0));
    enable_peer(allocator(), device_of(0), device_of(1));
  }
}

// So that a job which has failed adds no complaints as it is taken down.
Job::~Job() {
  for (const PoolId pool : pools_) witness_->let_go(static_cast<std::int64_t>(pool));
}

void Job::play(std::uint64_t operations) {
  constexpr std::uint64_t kSeason = 1000;
  const auto loop = [&] {
    std::unique_lock lock(mutex_);
    while (operations_ < operations && !testing::Test::HasFailure()) {
      const std::uint64_t number = steps_++;
      if (number % kSeason == 0) take_turn(lock, &Job::change_season, true);
      const Step& step = choose_step();
      take_turn(lock, step.take, step.alone);
      if (number % options_.steps_per_audit == 0) take_turn(lock, &Job::audit, true);
    }
    take_turn(lock, &Job::end_capture, true);
  };
  std::vector<std::jthread> others(static_cast<std::size_t>(options_.threads - 1));
  for (std::jthread& thread : others) thread = std::jthread(loop);
  loop();
  others.clear();
  EXPECT_FALSE(testing::Test::HasFailure()) << "the job stopped at step " << steps_;
}

void Job::take_turn(std::unique_lock<std::mutex>& lock, void (Job::*step)(), bool alone) {
  const bool beside_others = options_.threads > 1 && !alone;
  if (beside_others) {
    turn_.wait(lock, [this] { return awaiting_solitude_ == 0; });
    ++stepping_;
  } else {
    ++awaiting_solitude_;
    turn_.wait(lock, [this] { return stepping_ == 0; });
    --awaiting_solitude_;
  }
  witness_->failing.store(options_.driver_fails && calm_sizes_.empty(), std::memory_order_relaxed);
  try {
    (this->*step)();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  if (beside_others) --stepping_;
  if (stepping_ == 0) turn_.notify_all();
}

const Job::Step& Job::choose_step() {
  static constexpr std::array<Step, 18> kSteps{{
      {&Job::allocate, 364, 476, false},
      {&Job::free_any, 334, 450, false},
      {&Job::make_progress, 80, 59, false},
      {&Job::run_timer, 10, 1, false},
      {&Job::use_on_another_stream, 55, 10, false},
      {&Job::look_up, 10, 1, false},
      {&Job::reserve, 8, 0, false},
      {&Job::release, 7, 0, false},
      {&Job::retune, 8, 0, false},
      {&Job::share, 37, 1, false},
      {&Job::change_limit, 6, 0, true},
      {&Job::toggle_capture, 16, 0, true},
      {&Job::replace_stream, 20, 1, true},
      {&Job::toggle_pool, 10, 1, true},
      {&Job::save_pool, 7, 0, true},
      {&Job::restore_pool, 10, 0, true},
      {&Job::relocate, 12, 0, true},
      {&Job::free_wrongly, 6, 0, true},
  }};
  std::uint64_t roll = below(1000);
  for (const Step& step : kSteps) {
    const std::uint64_t share = calm_sizes_.empty() ? step.per_mille : step.calm_per_mille;
    if (roll < share) return step;
    roll -= share;
  }
  throw std::logic_error("the steps' shares do not add up");
}

void Job::change_season() {
  const bool was_calm = !calm_sizes_.empty();
  calm_sizes_.clear();
  announces_all_ = announces_all_ || (!capture_ && chance(0.3));
  if (!chance(options_.calm)) return;
  for (int i = 0; i < 16; ++i) calm_sizes_.push_back(1 + below(Bytes{1} << (8 + below(15))));
  if (was_calm) return;
  end_capture();
  allocator().configuration.change(concat(
      "cache_limit=off,trim=off,release_threshold=auto,release_policy=auto,limit=", kMemory));
  witness_->limit = kMemory;
}

void Job::retune() {
  const auto one_of = [this](std::vector<const char*> words) { return pick(words); };
  std::string settings = concat("moves=", one_of({"on", "on", "completed", "off"}));
  settings += concat(",release_threshold=", one_of({"off", "auto", "150MiB", "1GiB"}));
  settings += concat(",release_policy=", one_of({"strict", "adaptive"}));
  settings += concat(",timer=", one_of({"on", "on", "off"}));
  settings += concat(",trim=", one_of({"on", "off"}));
  settings += concat(",cache_limit=", one_of({"off", "off", "off", "0", "20MiB", "100MiB"}));
  settings += concat(",overflow=", one_of({"1", "40MiB", "200MiB"}));
  concurrently([&] { allocator().configuration.change(settings); });
  witness_->sleep(std::chrono::milliseconds(capture_ ? 0 : below(400)));
}

void Job::change_limit() {
  witness_->limit = chance(0.6) ? kMemory : 100 * kMiB + below(kMemory - 100 * kMiB);
  allocator().configuration.change(concat("limit=", witness_->limit.load()));
}

void Job::release() {
  failure_of([this] { concurrently([this] { allocator().release(); }); });
}

// The timer acts only if no call has come since its last step, and after seconds without a peak.
void Job::run_timer() {
  const Bytes before = allocator_->ledger.snapshot().sum().returned_ever;
  for (std::uint64_t step = 0; step < 5; ++step) {
    concurrently([this] { allocator().run_timer_step(); });
    witness_->sleep(std::chrono::milliseconds(capture_ ? 0 : below(400)));
  }
  if (allocator_->ledger.snapshot().sum().returned_ever > before) {
    ++coverage_["memory returned by the timer"];
  }
}

void Job::count_allocation(Device device, Bytes size) {
  Tally& expected = expected_[device];
  expected.requested += size;
  expected.allocated += round_up(size, unit());
  expected.allocated_ever += round_up(size, unit());
  expected.peak_requested = std::max(expected.peak_requested, expected.requested);
  ++expected.allocations;
}

void Job::count_free(Device device, Bytes size) {
  Tally& expected = expected_[device];
  expected.requested -= size;
  expected.allocated -= round_up(size, unit());
  expected.freed_ever += round_up(size, unit());
  ++expected.frees;
}

void Job::audit() {
  const auto counts = [this](const Tally& it) {
    // A peak depends on the order of overlapping calls, which only the allocator knows.
    return std::tuple(it.requested, it.allocated, options_.threads == 1 ? it.peak_requested : 0,
                      it.allocated_ever, it.freed_ever, it.allocations, it.frees);
  };
  for (const auto& [device, tally] : allocator_->ledger.snapshot().devices) {
    EXPECT_EQ(counts(tally), counts(expected_[device]));
    EXPECT_EQ(tally.reserved, witness_->held(device));
  }
  rig_->verify();
  if (audits_++ % 16 == 0) allocator_->validate();
}

// With nothing live and no release, ordinary calls alone have to bring each cache under its limit.
void Job::check_cache_limit() {
  // A graph whose end the driver cannot report keeps memory until a release.
  if (witness_->gate()->newest_graph(0) + witness_->gate()->newest_graph(1) > 0) return;
  const Bytes limit = below(3) * 16 * kMiB;
  allocator().configuration.change(concat("release_threshold=off,cache_limit=", limit));
  // The page or segment that the calls themselves use, and what is too coarse to go back in part.
  const Bytes allowed = 2 * limit + 4 * kMiB;
  const auto fullest = [this] {
    Bytes most = 0;
    for (const auto& entry : expected_) most = std::max(most, witness_->held(entry.first));
    return most;
  };
  if (fullest() > allowed) ++coverage_["caches over their limit"];
  for (int round = 0; round < 40 && fullest() > allowed; ++round) {
    rig_->finish_all();
    visit_all_streams();
  }
  EXPECT_LE(fullest(), allowed) << "with a cache_limit of " << limit;
}

void Job::finish(Coverage& coverage) {
  if (testing::Test::HasFailure()) return;
  witness_->failing = false;
  witness_->sleep(std::chrono::seconds(1));  // until no capture is in doubt
  while (shared_ && shared_->users > 0) drop_import();
  while (!blocks_.empty()) free_any();
  while (!pools_.empty()) drop_pool();
  if (any_paused_ && chance(0.5)) resume();
  // Pages that a failed pause or resume has left are no cache, and wait for a release.
  if (!any_paused_ && chance(0.7)) check_cache_limit();
  for (int round = 0; round < 2; ++round) {
    visit_all_streams();
    allocator().release();
  }
  audits_ = 0;
  audit();
  const Tally tally = allocator_->ledger.snapshot().sum();
  EXPECT_EQ(tally.pending + tally.reserved + tally.paused + tally.overflowed, 0);
  EXPECT_EQ(holdings().addresses, 0);
  rig_->finish_all();
  witness_->forget_finished_work();
  allocator_.reset();
  EXPECT_EQ(holdings(), Witness::Holdings{});
  rig_->verify();
  rig_->verify_returned();

  for (const auto& [what, count] : coverage_) coverage[what] += count;
  coverage["allocations"] += tally.allocations;
  coverage["injected failures"] += witness_->failures;
  coverage["out-of-memory errors"] += tally.out_of_memory_errors;
  coverage["pages moved"] += tally.pages_moved;
  coverage["releases"] += tally.releases;
  coverage["releases put off"] += tally.releases_deferred;
  coverage["pinned blocks"] += expected_[kPinnedHost].allocations;
}

}  // namespace tally::test
