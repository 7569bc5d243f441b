// H31 in docs/testing.md: a network library takes a block for one allocation of the driver.
#include <dlfcn.h>

#include <filesystem>

#include "tests/support/c_abi.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

bool ucx_sends_whole(void* block) {
  void* const library = dlopen(TALLY_STAND_IN_UCX, RTLD_NOW);
  const auto ask = reinterpret_cast<bool (*)(CUdeviceptr, std::size_t)>(
      dlsym(library, "stand_in_ucx_sends_whole"));
  return ask(address(block), kBlock);
}

TEST(Transports, ThatAreLoadedFirstGetSegmentsAndKeepTheirSettings) {
  for (const auto& [file, name] : std::initializer_list<std::pair<const char*, const char*>>{
           {"libuct_cuda.so.0", "UCX"},
           {"libnixl.so", "NIXL"},
           {"libtransfer_engine.so", "Mooncake"},
           {"site-packages/mooncake/engine.so", "Mooncake"}}) {
    const auto body = [relative = file, expected = name] {
      namespace fs = std::filesystem;
      const fs::path folder = concat(testing::TempDir(), "transport-", getpid());
      fs::create_directories((folder / relative).parent_path());
      fs::copy_file(TALLY_STAND_IN_UCX, folder / relative);
      ASSERT_NE(dlopen((folder / relative).c_str(), RTLD_NOW), nullptr);
      fs::remove_all(folder);
      unsetenv("UCX_TLS");
      EXPECT_TRUE(ucx_sends_whole(tally_malloc(kBlock, 0, nullptr)));
      EXPECT_THAT(tally_mode(TALLY_CUDA, 0),
                  testing::AllOf(testing::StartsWith("segments"), testing::EndsWith(expected)));
      EXPECT_EQ(std::getenv("UCX_TLS"), nullptr);
    };
    in_new_process("", body, "^$");
  }
}

TEST(Transports, ThatComeLateAreKeptFromTheEarlierBlocksFirstPages) {
  for (const auto& [given, changed] : std::initializer_list<std::pair<const char*, const char*>>{
           {"", "^cuda_ipc"},
           {"^tcp", "^tcp,cuda_ipc"},
           {"rc,cuda,sm", "rc,cuda_copy,sm"},
           {"cuda_ipc,rc,cuda_copy", "rc,cuda_copy"}}) {
    const auto body = [before = given, after = changed] {
      setenv("UCX_TLS", before, 1);
      void* const early = tally_malloc(kBlock, 0, nullptr);
      EXPECT_FALSE(ucx_sends_whole(early));
      tally_malloc(kBlock, 0, nullptr);
      EXPECT_TRUE(ucx_sends_whole(early));
      EXPECT_STREQ(std::getenv("UCX_TLS"), after);
      EXPECT_FALSE(stand_in::is_page(address(tally_malloc(kBlock, 0, nullptr))));
    };
    in_new_process("", body, "^tallyalloc: UCX has been loaded after [^\n]*\n$");
  }
}

}  // namespace
}  // namespace tally::test
