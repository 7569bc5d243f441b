#include "process/host/host_program.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <tuple>

namespace tally::test {
namespace {

using testing::HasSubstr;

TEST(HostProgram, ExportersAreFoundInTheEnvironment) {
  for (const auto& [name, yes, no, reason] :
       {std::tuple("PYTORCH_CUDA_ALLOC_CONF", "a:1, expandable_segments: False",
                   "expandable_segments:True", "expandable_segments:False"),
        std::tuple("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", "0", "NCCL")}) {
    setenv(name, yes, 1);
    EXPECT_THAT(find_exporter(), HasSubstr(reason));
    setenv(name, no, 1);
    EXPECT_EQ(find_exporter(), "");
    unsetenv(name);
  }
}

TEST(HostProgram, ServingEnginesAreKnownByTheirCommandOrTheirLibraries) {
  EXPECT_EQ(engine_of_argument("/opt/env/bin/vllm"), "vLLM");
  EXPECT_EQ(engine_of_argument("VLLM::EngineCore"), "vLLM");
  EXPECT_EQ(engine_of_argument("sglang.launch_server"), "SGLang");
  EXPECT_EQ(engine_of_argument("/envs/vllm/bin/python"), "");
  EXPECT_EQ(engine_of_library("/usr/lib/python3/dist-packages/sgl_kernel/ops.so"), "SGLang");
  EXPECT_EQ(engine_of_library("/envs/vllm/lib/site-packages/torch/lib/libc10.so"), "");
}

}  // namespace
}  // namespace tally::test
