// libtallyalloc.so on the stand-in driver. The numbers are those of the table in docs/testing.md.
#include <sys/wait.h>
#include <tallyalloc/tag.h>
#include <tallyalloc/tallyalloc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "tests/support/c_abi.h"

namespace tally::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kBlock = 8 * kMiB;

TEST(CAbi, LoadingItAndAskingForNothingCallNoDriver) {
  in_new_process("", [] {
    EXPECT_EQ(tally_malloc(0, 0, nullptr), nullptr);
    tally_free(nullptr, 0, 0, nullptr);
    EXPECT_EQ(tally_release(), TALLY_OK);
    EXPECT_EQ(figures().allocations, 0);
    EXPECT_EQ(stand_in::total_calls(), 0);
  });
}

TEST(CAbi, PausesARegionAndTakesOverflow) {
  in_new_process(
      "limit=8MiB,overflow=8MiB",
      [] {
        ASSERT_EQ(tally_push_region("weights"), TALLY_OK);
        void* const weights = tally_malloc(kBlock, 0, nullptr);
        tally_pop_tag();
        tally_malloc(kBlock, 0, nullptr);
        std::uint64_t moved = 0;
        EXPECT_EQ(tally_pause("wieghts", 1, &moved), TALLY_INVALID_ARGUMENT);
        EXPECT_THAT(tally_last_error(), HasSubstr("there are 'weights'"));
        EXPECT_EQ(tally_pause("weights", 1, &moved), TALLY_OK);
        EXPECT_EQ(std::tuple(moved, figures().paused, figures().overflowed),
                  std::tuple(kBlock, kBlock, kBlock));
        EXPECT_EQ(tally_bring_back(nullptr), TALLY_OK);
        EXPECT_EQ(tally_resume(nullptr, &moved), TALLY_OUT_OF_MEMORY);
        EXPECT_EQ(std::tuple(moved, figures().overflowed), std::tuple(0, 0));
        tally_free(weights, kBlock, 0, nullptr);
        EXPECT_EQ(tally_resume(nullptr, &moved), TALLY_OK);
      },
      "has overflowed to host memory");
}

TEST(CAbi, ServesPyTorchsPluggableRouteWithRecordStream) {
  in_new_process("", [] {
    void* const block = tally_malloc(kBlock, 0, nullptr);
    use_device(0);
    CUstream side = cu(new_stream());
    stand_in::launch_touch(side, address(block), kBlock);
    EXPECT_EQ(tally_record_stream(block, side), TALLY_OK);
    int foreign = 0;
    EXPECT_EQ(tally_record_stream(&foreign, side), TALLY_OK);
    tally_free(block, kBlock, 0, nullptr);
    EXPECT_EQ(figures(TALLY_CUDA, 0).pending, kBlock);
    EXPECT_NE(tally_malloc(kBlock, 0, nullptr), block);
    stand_in::finish_all();
    EXPECT_EQ(tally_malloc(kBlock, 0, nullptr), block);
  });
}

TEST(CAbi, AFailedMallocThrowsAndNeverGivesNull) {
  in_new_process("limit=0.5", [] {
    EXPECT_THAT([] { tally_malloc(600 * kMiB, 0, nullptr); },
                ThrowsMessage<std::runtime_error>(testing::StartsWith("CUDA out of memory.")));
    EXPECT_THAT(tally_last_error(), HasSubstr("a limit of 512.00 MiB"));
    EXPECT_THAT([] { tally_malloc(1, 5, nullptr); },
                ThrowsMessage<std::runtime_error>(HasSubstr("cuda:5")));
    EXPECT_NE(tally_malloc(kBlock, 0, nullptr), nullptr);
  });
}

TEST(CAbi, ABadEnvironmentIsNamedAtTheFirstCall) {
  in_new_process("mod=pages", [] {
    EXPECT_THAT(
        [] { tally_malloc(1, 0, nullptr); },
        ThrowsMessage<std::runtime_error>(HasSubstr("TALLYALLOC_CONF: unknown setting 'mod'")));
  });
}

TEST(CAbi, PinnedGivenAsATypeIsToldWhereItBelongs) {
  in_new_process("", [] {
    setenv("STAND_IN_DEVICES", "0", 1);
    void* block = nullptr;
    EXPECT_EQ(tally_allocate(&block, kBlock, 0, TALLY_PINNED, 0, nullptr), TALLY_NO_DEVICE);
    EXPECT_THAT(tally_last_error(), HasSubstr("For pinned memory, pass TALLY_CPU as the type"));
  });
}

TEST(CAbi, ADoubleFreeIsPrintedAndNotThrown) {
  const auto body = [] {
    void* const block = tally_malloc(kBlock, 0, nullptr);
    tally_free(block, kBlock, 0, nullptr);
    tally_free(block, kBlock, 0, nullptr);
    EXPECT_EQ(figures().frees, 1);
  };
  in_new_process("", body, "tallyalloc: cannot free 0x[0-9a-f]+: a double free");
}

TEST(CAbi, SeveralGpusMeanSegmentsAndAreSummedByType) {
  in_new_process("", [] {
    stand_in::reset({.devices = 2});
    void* const block = tally_malloc(kBlock, 0, nullptr);
    tally_malloc(2 * kBlock, 1, nullptr);
    void* pinned = nullptr;
    EXPECT_EQ(tally_allocate(&pinned, 512, 0, TALLY_CPU, TALLY_PINNED, nullptr), TALLY_OK);
    EXPECT_THAT(tally_mode(TALLY_CUDA, 1), HasSubstr("segments: several GPUs"));
    EXPECT_EQ(figures(TALLY_CUDA).allocated, 3 * kBlock);
    EXPECT_EQ(figures().allocated, 3 * kBlock + 512);
    EXPECT_EQ(tally_enable_peer(1, 0), TALLY_OK);
    EXPECT_TRUE(stand_in::can_access(1, address(block), kBlock));
    EXPECT_EQ(tally_enable_peer(2, 0), TALLY_NO_DEVICE);
  });
}

// H19
TEST(CAbi, AFreeAfterTheDriversShutdownCallsNothing) {
  static void* block = nullptr;
  static CUstream stream = nullptr;
  const auto body = [] {
    // Handlers run last to first, as the destructor of an older static object and the driver's do.
    std::atexit([] {
      tally_free(block, kBlock, 0, stream);
      tally_release();
      std::fprintf(stderr, "freed %d\n", static_cast<int>(figures().frees));
    });
    ok(cuInit(0));
    std::atexit(stand_in::shut_down);
    use_device(0);
    stream = cu(new_stream());
    block = tally_malloc(kBlock, 0, stream);
  };
  in_new_process("release_threshold=1MiB", body, "^freed 1\n$");
}

// H20: any driver call would end the child with the stand-in's own status.
TEST(CAbi, AForkedChildFreesAndUsesTheCpuButIsToldWhyItCannotUseTheGpu) {
  in_new_process("release_threshold=12MiB", [] {
    tally_free(tally_malloc(512, 0, nullptr), 512, 0, nullptr);
    use_device(0);
    CUstream stream = cu(new_stream());
    void* const first = tally_malloc(kBlock, 0, nullptr);
    void* const second = tally_malloc(kBlock, 0, stream);
    const pid_t child = fork();
    if (child == 0) {
      tally_free(first, kBlock, 0, nullptr);
      tally_free(second, kBlock, 0, stream);
      for (int i = 0; i < 100; ++i) {
        EXPECT_THAT([] { tally_malloc(512, 0, nullptr); },
                    ThrowsMessage<std::runtime_error>(HasSubstr("fork")));
      }
      void* host = nullptr;
      EXPECT_EQ(tally_allocate(&host, 512, 0, TALLY_CPU, TALLY_PINNED, nullptr), TALLY_FORKED);
      EXPECT_EQ(tally_allocate(&host, kBlock, 0, TALLY_CPU, 0, nullptr), TALLY_OK);
      EXPECT_EQ(tally_release(), TALLY_OK);
      std::exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(figures(TALLY_CUDA).allocated, 2 * kBlock);
  });
}

TEST(CAbi, ScopesNameTheHolders) {
  in_new_process(
      "",
      [] {
        void* block = nullptr;
        tally_allocate(&block, 5, 0, TALLY_CPU, 0, nullptr);
        {
          const TagScope outer("decode");
          tally_malloc(100, 0, nullptr);
          const TagScope inner("cache");
          tally_malloc(700, 0, nullptr);
          tally_malloc(800, 0, nullptr);
        }
        using Line = std::tuple<int, std::string, std::uint64_t, std::uint64_t>;
        std::vector<Line> lines;
        const auto add = [](const tally_holder* it, void* all) {
          static_cast<std::vector<Line>*>(all)->emplace_back(it->type, it->tag, it->requested,
                                                             it->blocks);
        };
        EXPECT_EQ(tally_visit_holders(TALLY_ALL, TALLY_ALL, add, &lines), TALLY_OK);
        EXPECT_EQ(lines, (std::vector<Line>{{TALLY_CUDA, "decode/cache", 1500, 2},
                                            {TALLY_CUDA, "decode", 100, 1},
                                            {TALLY_CPU, "", 5, 1}}));
        EXPECT_EQ(tally_pop_tag(), TALLY_INVALID_ARGUMENT);
        EXPECT_THROW(TagScope(nullptr), std::invalid_argument);
        EXPECT_EQ(tally_print_summary(stderr), TALLY_OK);
      },
      "all cuda +2.50 KiB");
}

TEST(CAbi, ACallbackHearsOfReleasesUntilItIsRemoved) {
  in_new_process("release_threshold=8MiB", [] {
    std::vector<std::uint64_t> returned;
    const auto note = [](const tally_release_report* it, void* all) {
      static_cast<std::vector<std::uint64_t>*>(all)->push_back(it->returned);
      EXPECT_EQ(figures(it->type, it->index).reserved, it->reserved);
      tally_release();
    };
    std::uint64_t id = 0;
    EXPECT_EQ(tally_add_release_callback(note, &returned, &id), TALLY_OK);
    tally_free(tally_malloc(kBlock, 0, nullptr), kBlock, 0, nullptr);
    EXPECT_EQ(tally_remove_release_callback(id), TALLY_OK);
    tally_release();
    EXPECT_EQ(returned, std::vector<std::uint64_t>{kBlock});
    EXPECT_EQ(tally_remove_release_callback(id), TALLY_INVALID_ARGUMENT);
  });
}

}  // namespace
}  // namespace tally::test
