// H22 in docs/testing.md: NCCL registers the buffers of a collective that is captured in a graph.
#include <dlfcn.h>
#include <tallyalloc/instance.h>

#include <fstream>

#include "tests/support/c_abi.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

constexpr const char* kRegister = "NCCL_GRAPH_REGISTER";
constexpr const char* kSwitchedOff =
    "^tallyalloc: NCCL 2.27.5 can corrupt [^\n]*NCCL_GRAPH_REGISTER has been set to 0[^\n]*\n$";
constexpr const char* kSegmentsUsed = "^tallyalloc: NCCL 2.27.5 [^\n]*segments are used[^\n]*\n$";

class Nccl {
 public:
  explicit Nccl(const char* version = "22705", const char* users_choice = nullptr) {
    setenv("STAND_IN_NCCL_VERSION", version, 1);
    setenv("NCCL_CONF_FILE", "/dev/null", 1);
    users_choice != nullptr ? setenv(kRegister, users_choice, 1) : unsetenv(kRegister);
  }

  bool is_sound_on(void* block) const {
    const auto ask = reinterpret_cast<bool (*)(CUdeviceptr, std::size_t)>(
        dlsym(library_, "stand_in_nccl_capture_is_sound"));
    return ask(address(block), kBlock);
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

TEST(GraphRegistration, IsSwitchedOffUnlessTheUserHasChosen) {
  const auto body = [] {
    const Nccl nccl;
    EXPECT_TRUE(nccl.is_sound_on(new_buffer()));
    EXPECT_TRUE(uses_pages());
    unsetenv(kRegister);
    EXPECT_FALSE(nccl.is_sound_on(new_buffer()));
  };
  in_new_process("", body, kSwitchedOff);
}

TEST(GraphRegistration, ThatTheUserWantsGetsSegmentsWhateverTheMode) {
  for (const char* settings : {"", "mode=pages"}) {
    const auto body = [] {
      const Nccl nccl("22705", "1");
      EXPECT_TRUE(nccl.is_sound_on(new_buffer()));
      EXPECT_THAT(tally_mode(TALLY_CUDA, 0), testing::StartsWith("segments: NCCL 2.27.5"));
      EXPECT_STREQ(std::getenv(kRegister), "1");
    };
    in_new_process(settings, body, kSegmentsUsed);
  }
}

TEST(GraphRegistration, MayBeChosenInNcclsOwnFile) {
  const auto body = [] {
    const Nccl nccl;
    const std::string path = concat(testing::TempDir(), "nccl-", getpid(), ".conf");
    std::ofstream(path) << "# settings\nNCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER=1\n";
    setenv("NCCL_CONF_FILE", path.c_str(), 1);
    EXPECT_FALSE(uses_pages());
    EXPECT_EQ(std::getenv(kRegister), nullptr);
    std::remove(path.c_str());
  };
  in_new_process("", body, kSegmentsUsed);
}

TEST(GraphRegistration, IsLeftAloneWhereItDoesNoHarm) {
  for (const auto& [settings, version, choice] :
       std::initializer_list<std::array<const char*, 3>>{{"", "22803", nullptr},
                                                         {"", "22803", "1"},
                                                         {"", "21003", nullptr},
                                                         {"", "22705", "0"},
                                                         {"mode=segments", "22705", nullptr}}) {
    const auto body = [pages = *settings == '\0', release = version, chosen = choice] {
      const Nccl nccl(release, chosen);
      EXPECT_TRUE(nccl.is_sound_on(new_buffer()));
      EXPECT_EQ(uses_pages(), pages);
      EXPECT_STREQ(std::getenv(kRegister), chosen);
    };
    in_new_process(settings, body, "^$");
  }
}

TEST(GraphRegistration, OfAnNcclThatIsLoadedLateIsSwitchedOffBeforeACapture) {
  const auto body = [] {
    void* const buffer = new_buffer();
    use_device(0);
    const Nccl nccl;
    EXPECT_FALSE(nccl.is_sound_on(buffer));
    tally_allocator* allocator = nullptr;
    tally_pool* pool = nullptr;
    ASSERT_EQ(tally_process_allocator(&allocator), TALLY_OK);
    ASSERT_EQ(tally_pool_create(&pool, allocator, TALLY_CUDA, 0), TALLY_OK);
    ASSERT_EQ(tally_pool_begin_capture(pool, cu(new_stream())), TALLY_OK);
    EXPECT_TRUE(nccl.is_sound_on(buffer));
  };
  in_new_process("", body, kSwitchedOff);
}

}  // namespace
}  // namespace tally::test
