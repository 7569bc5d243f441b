// PyTorch does not say what a request is for, but the functions that make these are exported.
#include "process/host/torch_state.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

namespace tally {
namespace {

/// The beginnings of their mangled names, which hold for every overload and release.
constexpr std::array<std::string_view, 6> kMakers{"_ZN2at4cuda24getCurrentCUDABlasHandle",
                                                  "_ZN2at4cuda22getCUDABlasLtWorkspace",
                                                  "_ZN2at4cuda25allocateCUDABlasWorkspace",
                                                  "_ZN2at4cuda9CUDAGraph",
                                                  "_ZN2at17CUDAGeneratorImpl",
                                                  "_ZN2at6native25_cudnn_init_dropout_state"};

/// Enough for our own frames and for at::empty(), with its two passes through the dispatcher.
constexpr int kFrames = 24;

// The code of PyTorch's GPU library, which is never unloaded.
std::atomic<std::uintptr_t> code_begin = 0;
std::atomic<std::uintptr_t> code_end = 0;

int note_if_torch(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
  const std::string_view path = library->dlpi_name;
  if (!path.ends_with("/libtorch_cuda.so") && !path.ends_with("/libtorch_hip.so")) return 0;
  std::uintptr_t end = 0;
  for (const auto& part : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (part.p_type == PT_LOAD) end = std::max(end, part.p_vaddr + part.p_memsz);
  }
  code_begin = library->dlpi_addr;
  code_end = library->dlpi_addr + end;
  return 1;
}

// dladdr() reads all of a library's symbols, so its answers are remembered.
bool is_in_a_maker(std::uintptr_t code) {
  static std::array<std::atomic<std::uintptr_t>, 4093>
      answers;  // twice the address, plus the answer
  std::atomic<std::uintptr_t>& answer = answers[code % answers.size()];
  if (const std::uintptr_t known = answer; known / 2 == code) return known % 2 != 0;
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(code), &found);
  const std::string_view name = found.dli_sname != nullptr ? found.dli_sname : "";
  const bool makes = std::ranges::any_of(kMakers, [name](auto it) { return name.starts_with(it); });
  answer = 2 * code + (makes ? 1 : 0);
  return makes;
}

}  // namespace

bool is_for_torch_itself(Bytes size) {
  // A generator's state is a few numbers, and the others are far larger. The operators on the sizes
  // in between are so quick that reading the stack would show.
  if (size > 64 && size < 32 * kKiB) return false;
  if (code_end == 0 && dl_iterate_phdr(note_if_torch, nullptr) == 0) return false;
  std::array<void*, kFrames> frames{};
  backtrace(frames.data(), kFrames);
  return std::ranges::any_of(frames, [](const void* frame) {
    const auto code = reinterpret_cast<std::uintptr_t>(frame);
    return code >= code_begin && code < code_end && is_in_a_maker(code);
  });
}

}  // namespace tally
