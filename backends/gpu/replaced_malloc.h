// A library that has taken the place of cudaMalloc or hipMalloc, as torch_memory_saver does when it
// is preloaded. It expects to see all of the program's memory, so segments are bought through it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backends/types.h"
#include "base/bytes.h"

namespace tally::gpu {

class ReplacedMalloc {
 public:
  /// `prefix` is that of the vendor's functions, and `runtime` how its library's name begins.
  static std::optional<ReplacedMalloc> find(std::string_view prefix, std::string_view runtime);

  /// The name of its file.
  const std::string& library() const { return library_; }

  // On the current device. Both throw Error.
  Address allocate(Bytes size) const;
  void free(Address base) const;

 private:
  void check(int status, std::string_view call) const;

  std::string prefix_;
  std::string library_;
  int (*malloc_)(void**, std::size_t) = nullptr;
  int (*free_)(void*) = nullptr;
};

}  // namespace tally::gpu
