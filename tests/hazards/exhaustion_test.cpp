// Impossible requests, and a host that has run out of something, through the C ABI.
// Each case runs beside live blocks, whose contents have to survive it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tallyalloc/instance.h>

#include <climits>
#include <cstring>

#include "base/descriptor.h"
#include "base/process_size.h"
#include "tests/support/c_abi.h"
#include "tests/support/cuda_fixture.h"
#include "tests/support/scoped_limit.h"
#include "tests/support/trace_text.h"

namespace tally::test {
namespace {

using testing::HasSubstr;

struct Where {
  int type = 0;
  int index = 0;
};
constexpr Where kOnGpu{TALLY_CUDA, 0};
constexpr Where kOnHost{TALLY_CPU, 0};
constexpr std::array<Where, 3> kEverywhere{kOnGpu, kOnHost, {TALLY_CPU, TALLY_PINNED}};

/// A block full of one value, which it expects to find there when it is freed.
class Filled {
 public:
  Filled(Where where, void* pointer, std::size_t size)
      : on_gpu_(where.type == TALLY_CUDA), pointer_(pointer), size_(size) {
    if (on_gpu_) {
      stand_in::launch_fill(nullptr, address(pointer), size, kValue);
      stand_in::finish_all();
    } else {
      std::memset(pointer, kValue, size);
    }
  }
  Filled(const Filled&) = delete;
  Filled& operator=(const Filled&) = delete;
  ~Filled() {
    if (on_gpu_) {
      stand_in::launch_check(nullptr, address(pointer_), size_, kValue);
      stand_in::finish_all();
    } else {
      EXPECT_EQ(std::memcmp(pointer_, std::string(size_, kValue).data(), size_), 0);
    }
    EXPECT_EQ(tally_deallocate(pointer_, nullptr), TALLY_OK);
  }

 private:
  static constexpr char kValue = 'x';
  bool on_gpu_;
  void* pointer_;
  std::size_t size_;
};

tally_status ask(Where where, std::size_t size, void*& pointer, std::size_t alignment = 0) {
  pointer = &size;  // to be overwritten
  const tally_status status =
      tally_allocate(&pointer, size, alignment, where.type, where.index, nullptr);
  EXPECT_EQ(pointer != nullptr, status == TALLY_OK && size > 0);
  return status;
}

Filled filled(Where where, std::size_t size = 64 * kKiB) {
  void* pointer = nullptr;
  EXPECT_EQ(ask(where, size, pointer), TALLY_OK) << tally_last_error();
  return {where, pointer, size};
}

void expect_refusal(tally_status status, tally_status expected, const std::string& words) {
  EXPECT_EQ(status, expected);
  EXPECT_THAT(tally_last_error(), HasSubstr(words));
}

tally_allocator* the_allocator() {
  tally_allocator* allocator = nullptr;
  EXPECT_EQ(tally_process_allocator(&allocator), TALLY_OK);
  return allocator;
}

class Exhaustion : public testing::TestWithParam<const char*> {
 protected:
  /// `first` runs before any device is open.
  static void beside_live_blocks(const std::function<void()>& body, const char* stderr_holds = "^$",
                                 const std::function<void()>& first = {}) {
    const auto job = [&] {
      ok(cuInit(0));
      use_device(0);
      if (first) first();
      {
        const std::array blocks{filled(kEverywhere[0], 3 * kMiB), filled(kEverywhere[1], 3 * kMiB),
                                filled(kEverywhere[2])};
        const std::uint64_t live = figures().allocated;
        body();
        EXPECT_EQ(figures().allocated, live);
        for (const Where where : kEverywhere) filled(where);
      }
      EXPECT_EQ(tally_release(), TALLY_OK);
      EXPECT_EQ(figures().reserved, 0);
      expect_no_violations();
    };
    in_new_process(concat("mode=", GetParam()).c_str(), job, stderr_holds);
  }

  static void trace_to(const std::string& path) {
    EXPECT_EQ(tally_configure(concat("trace=", path).c_str()), TALLY_OK);
  }

  /// Enough for the trace to be written out several times.
  static void make_many_calls() {
    for (int i = 0; i < 4000; ++i) filled(kOnHost, 64);
  }
};

TEST_P(Exhaustion, ASizeOfZeroIsNullAndCountsForNothing) {
  beside_live_blocks([] {
    const tally_figures before = figures();
    for (const Where where : kEverywhere) {
      void* pointer = nullptr;
      EXPECT_EQ(ask(where, 0, pointer, 4096), TALLY_OK);
      EXPECT_EQ(tally_record_stream(pointer, nullptr), TALLY_OK);
      EXPECT_EQ(tally_deallocate(pointer, nullptr), TALLY_OK);
      EXPECT_EQ(tally_allocator_reserve(the_allocator(), 0, where.type, where.index, nullptr),
                TALLY_OK);
    }
    const tally_figures after = figures();
    EXPECT_EQ(std::memcmp(&before, &after, sizeof before), 0);
  });
}

TEST_P(Exhaustion, SizesThatWouldWrapWhenRoundedAreOutOfMemory) {
  beside_live_blocks([] {
    std::vector<std::size_t> sizes;
    for (const std::size_t edge : {0UL, 1UL << 63, 1UL << 56, 1UL << 55, 1UL << 48}) {
      for (const std::size_t under : {1UL, 63UL, 511UL, 512UL, 2 * kMiB - 1, 2 * kMiB, kGiB}) {
        sizes.insert(sizes.end(), {edge - under, edge == 0 ? SIZE_MAX : edge + under - 1});
      }
    }
    for (const Where where : kEverywhere) {
      void* pointer = nullptr;
      for (const std::size_t size : sizes) {
        for (const std::size_t alignment : {0UL, 4 * kMiB, 1UL << 63}) {
          expect_refusal(ask(where, size, pointer, alignment), TALLY_OUT_OF_MEMORY,
                         "out of memory. Tried to allocate");
        }
        expect_refusal(
            tally_allocator_reserve(the_allocator(), size, where.type, where.index, nullptr),
            TALLY_OUT_OF_MEMORY, "out of memory. Tried to allocate");
      }
      for (const std::size_t alignment : {1UL << 50, 1UL << 55, 1UL << 56, 1UL << 63}) {
        expect_refusal(ask(where, 1, pointer, alignment), TALLY_OUT_OF_MEMORY, "out of memory");
      }
      expect_refusal(ask(where, 1, pointer, SIZE_MAX), TALLY_INVALID_ARGUMENT, "power of two");
    }
    EXPECT_THAT([] { tally_malloc(SIZE_MAX, 0, nullptr); },
                testing::ThrowsMessage<std::runtime_error>(HasSubstr("more than 1EB")));
  });
}

TEST_P(Exhaustion, LimitsNearTheLargestSizeAreNoLimits) {
  beside_live_blocks([] {
    for (const char* key : {"limit=", "cache_limit=", "release_threshold="}) {
      EXPECT_EQ(tally_configure(concat(key, SIZE_MAX - 1).c_str()), TALLY_OK);
      expect_refusal(tally_configure(concat(key, "18446744073709551616").c_str()),
                     TALLY_BAD_SETTING, "bad value '18446744073709551616'");
    }
    for (const Where where : kEverywhere) filled(where, 5 * kMiB);
    EXPECT_EQ(figures().returned_ever, 0);
  });
}

TEST_P(Exhaustion, ADeviceThatDoesNotExistIsNamed) {
  beside_live_blocks([] {
    void* pointer = nullptr;
    for (const int index : {1, 63, 64, -1, -2, INT_MAX, INT_MIN}) {
      const std::string name = concat("there is no device cuda:", index);
      expect_refusal(ask({TALLY_CUDA, index}, 1, pointer), TALLY_NO_DEVICE, name);
      expect_refusal(tally_allocator_reserve(the_allocator(), 1, TALLY_CUDA, index, nullptr),
                     TALLY_NO_DEVICE, name);
      expect_refusal(tally_enable_peer(0, index), TALLY_NO_DEVICE, name);
      expect_refusal(tally_enable_peer(index, 0), TALLY_NO_DEVICE, name);
      expect_refusal(tally_enable_peer(index, index), TALLY_NO_DEVICE, name);
      tally_pool* pool = nullptr;
      expect_refusal(tally_pool_create(&pool, the_allocator(), TALLY_CUDA, index), TALLY_NO_DEVICE,
                     name);
      EXPECT_EQ(tally_mode(TALLY_CUDA, index), nullptr);
      if (index != TALLY_PINNED) {
        expect_refusal(ask({TALLY_CPU, index}, 1, pointer), TALLY_NO_DEVICE, "no device cpu:");
      }
      // A free's device only says where to look first.
      tally_free(tally_malloc(1, 0, nullptr), 1, index, nullptr);
    }
    for (const int type : {3, 256, -1, INT_MIN}) {
      expect_refusal(ask({type, 0}, 1, pointer), TALLY_INVALID_ARGUMENT, "is no device type");
      expect_refusal(tally_release_device(type, 0), TALLY_INVALID_ARGUMENT, "is no device type");
    }
    // Those that choose among the devices in use open none, so they cannot know what exists.
    expect_refusal(tally_release_device(TALLY_CUDA, -2), TALLY_INVALID_ARGUMENT, "device index");
    EXPECT_EQ(tally_release_device(TALLY_CUDA, INT_MAX), TALLY_OK);
    EXPECT_EQ(figures(TALLY_CUDA, INT_MAX).reserved + figures().releases, 0);
  });
}

TEST_P(Exhaustion, OfAddressSpaceIsOutOfMemoryAndNamed) {
  constexpr Bytes kRoom = 256 * kMiB;
  constexpr Bytes kSize = 16 * kMiB;
  // Before any device has reserved addresses, which would outlast the limit.
  const auto run_out = [] {
    const Filled small = filled(kOnHost);
    const ScopedLimit addresses(RLIMIT_AS, process_size().addresses + kRoom);
    std::array<void*, kRoom / kSize + 1> blocks{};
    std::size_t count = 0;
    tally_status status = TALLY_OK;
    while ((status = ask(kOnHost, kSize, blocks.at(count))) == TALLY_OK) ++count;
    expect_refusal(status, TALLY_OUT_OF_MEMORY, "address space (ulimit -v)");
    EXPECT_GE(count * kSize, kRoom * 3 / 4);
    for (void* const block : blocks) EXPECT_EQ(tally_deallocate(block, nullptr), TALLY_OK);
    // What the small blocks had is of use to a large one.
    EXPECT_EQ(ask(kOnHost, kRoom / 2, blocks[0]), TALLY_OK) << tally_last_error();
    EXPECT_EQ(tally_deallocate(blocks[0], nullptr), TALLY_OK);
  };
  beside_live_blocks([] {}, "^$", run_out);
}

TEST_P(Exhaustion, OfMappingsIsOutOfMemoryAndNamed) {
  if (mapping_limit() > 1 << 17) GTEST_SKIP() << "vm.max_map_count is too high to reach quickly";
  beside_live_blocks([] {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t span = (mapping_limit() + 2) * page;
    std::array<void*, 64> blocks{};
    for (std::size_t i = 0; i < 8; ++i) EXPECT_EQ(ask(kOnHost, 4 * kMiB, blocks[i]), TALLY_OK);
    char* const hog = static_cast<char*>(
        mmap(nullptr, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    for (char* at = hog + page; mprotect(at, page, PROT_READ) == 0;) at += 2 * page;

    // Holes, and their return, take mappings too.
    for (std::size_t i = 0; i < 8; i += 2) {
      EXPECT_EQ(tally_deallocate(std::exchange(blocks[i], nullptr), nullptr), TALLY_OK);
    }
    EXPECT_EQ(tally_release_device(TALLY_CPU, 0), TALLY_OK);
    // Neighbours merge into one mapping, which the alignment prevents.
    tally_status status = TALLY_OK;
    for (std::size_t i = 8; i < blocks.size() && status == TALLY_OK; ++i) {
      status = ask(kOnHost, 6 * kMiB, blocks[i], 16 * kMiB);
    }
    munmap(hog, span);
    expect_refusal(status, TALLY_OUT_OF_MEMORY, "vm.max_map_count");
    for (void* const block : blocks) EXPECT_EQ(tally_deallocate(block, nullptr), TALLY_OK);
  });
}

TEST_P(Exhaustion, OfDescriptorsStopsNothingButTheOpeningOfATrace) {
  const auto open_trace = [] {
    const ScratchFile file;
    trace_to(file.path);
    {
      const ScopedLimit no_files(RLIMIT_NOFILE, 0);
      void* pointer = nullptr;
      expect_refusal(ask(kOnHost, 1, pointer), TALLY_BAD_SETTING, "Too many open files");
    }
    filled(kOnHost);
  };
  const auto work = [] {
    const ScopedLimit no_files(RLIMIT_NOFILE, 0);
    for (const Where where : kEverywhere) filled(where, 5 * kMiB);
    EXPECT_EQ(tally_release(), TALLY_OK);
    void* pointer = nullptr;
    expect_refusal(ask(kOnGpu, kGiB, pointer), TALLY_OUT_OF_MEMORY, "with no limit. The largest");
  };
  beside_live_blocks(work, "^$", open_trace);
}

TEST_P(Exhaustion, OfTheDiskEndsTheTraceWithOneMessage) {
  beside_live_blocks(make_many_calls,
                     "^tallyalloc: the trace '/dev/full' ends here[^\n]*No space left on device\n$",
                     [] { trace_to("/dev/full"); });
}

TEST_P(Exhaustion, OfAFilesSizeLeavesATraceThatCanBeRead) {
  const ScratchFile file;
  const auto work = [&] {
    {
      const ScopedLimit size(RLIMIT_FSIZE, 100 * kKiB);
      make_many_calls();
    }
    make_many_calls();
    EXPECT_THAT(read_trace(file.path).blocks, testing::AllOf(testing::Gt(500), testing::Lt(2000)));
    std::remove(file.path.c_str());
  };
  beside_live_blocks(work, "^tallyalloc: the trace '[^']*' ends here: File too large\n$",
                     [&] { trace_to(file.path); });
}

TEST_P(Exhaustion, OfAPipesReaderEndsTheTraceAndNotTheJob) {
  const ScratchFile file;
  Descriptor reader;
  const auto open_pipe = [&] {
    EXPECT_EQ(mkfifo(file.path.c_str(), 0600), 0);
    reader = Descriptor(open(file.path.c_str(), O_RDONLY | O_NONBLOCK));
    trace_to(file.path);
  };
  const auto work = [&] {
    std::remove(file.path.c_str());
    reader = {};
    make_many_calls();
  };
  beside_live_blocks(work, "^tallyalloc: the trace [^\n]*Broken pipe\n$", open_pipe);
}

TALLY_IN_EACH_MODE(Exhaustion);

}  // namespace
}  // namespace tally::test
