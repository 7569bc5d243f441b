// H22 and H30 in docs/testing.md: NCCL registers the buffers of a collective that is captured in a
// graph.
#include <dlfcn.h>
#include <tallyalloc/instance.h>

#include <fstream>

#include "tests/support/c_abi.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

constexpr const char* kRegister = "NCCL_GRAPH_REGISTER";
constexpr const char* kSegmentsUsed =
    "^tallyalloc: NCCL_GRAPH_REGISTER is on[^\n]*segments are used[^\n]*\n$";

void choose(const char* users_choice) {
  setenv("NCCL_CONF_FILE", "/dev/null", 1);
  users_choice != nullptr ? setenv(kRegister, users_choice, 1) : unsetenv(kRegister);
}

class Nccl {
 public:
  bool would_register(void* block) const {
    const auto ask =
        reinterpret_cast<bool (*)(CUdeviceptr)>(dlsym(library_, "stand_in_nccl_would_register"));
    return ask(address(block));
  }

 private:
  void* library_ = dlopen(TALLY_STAND_IN_NCCL, RTLD_NOW);
};

void* new_buffer() {
  return tally_malloc(kBlock, 0, nullptr);
}

bool uses_pages() {
  return std::string_view(tally_mode(TALLY_CUDA, 0)).starts_with("pages");
}

void begin_announced_capture(Stream stream) {
  tally_allocator* allocator = nullptr;
  tally_pool* pool = nullptr;
  ASSERT_EQ(tally_process_allocator(&allocator), TALLY_OK);
  ASSERT_EQ(tally_pool_create(&pool, allocator, TALLY_CUDA, 0), TALLY_OK);
  ASSERT_EQ(tally_pool_begin_capture(pool, cu(stream)), TALLY_OK);
}

TEST(GraphRegistration, IsSwitchedOffBeforeNcclIsEvenLoaded) {
  const auto body = [] {
    choose(nullptr);
    void* const buffer = new_buffer();
    const Nccl nccl;
    EXPECT_FALSE(nccl.would_register(buffer));
    EXPECT_TRUE(uses_pages());
    unsetenv(kRegister);
    EXPECT_TRUE(nccl.would_register(buffer));
  };
  in_new_process("", body, "^$");
}

TEST(GraphRegistration, ThatTheUserWantsGetsSegmentsWhateverTheMode) {
  for (const char* settings : {"", "mode=pages"}) {
    const auto body = [] {
      choose("1");
      EXPECT_FALSE(Nccl().would_register(new_buffer()));
      EXPECT_THAT(tally_mode(TALLY_CUDA, 0), testing::StartsWith("segments: NCCL_GRAPH_REGISTER"));
      EXPECT_STREQ(std::getenv(kRegister), "1");
    };
    in_new_process(settings, body, kSegmentsUsed);
  }
}

TEST(GraphRegistration, MayBeChosenInNcclsOwnFile) {
  const auto body = [] {
    choose(nullptr);
    const std::string path = concat(testing::TempDir(), "nccl-", getpid(), ".conf");
    std::ofstream(path) << "# settings\nNCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER=1\n";
    setenv("NCCL_CONF_FILE", path.c_str(), 1);
    EXPECT_FALSE(uses_pages());
    EXPECT_EQ(std::getenv(kRegister), nullptr);
    std::remove(path.c_str());
  };
  in_new_process("", body, kSegmentsUsed);
}

TEST(GraphRegistration, IsLeftAloneWithSegments) {
  const auto body = [] {
    choose(nullptr);
    EXPECT_FALSE(Nccl().would_register(new_buffer()));
    EXPECT_EQ(std::getenv(kRegister), nullptr);
  };
  in_new_process("mode=segments", body, "^$");
}

TEST(GraphRegistration, IsMentionedOnceToARankThatCaptures) {
  const auto body = [] {
    choose(nullptr);
    setenv("RANK", "0", 1);
    const Nccl nccl;
    new_buffer();
    use_device(0);
    begin_announced_capture(new_stream());
    begin_announced_capture(new_stream());
  };
  in_new_process("", body, "^tallyalloc: NCCL_GRAPH_REGISTER has been set to 0[^\n]*\n$");
}

TEST(GraphRegistration, ThatIsSwitchedOnLateGivesTheGraphSegments) {
  const auto body = [] {
    choose(nullptr);
    new_buffer();
    use_device(0);
    choose("1");
    const Stream stream = new_stream();
    begin_announced_capture(stream);
    EXPECT_FALSE(Nccl().would_register(tally_malloc(kBlock, 0, cu(stream))));
  };
  in_new_process("", body, kSegmentsUsed);
}

}  // namespace
}  // namespace tally::test
