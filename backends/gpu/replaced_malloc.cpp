#include "backends/gpu/replaced_malloc.h"

#include <dlfcn.h>
#include <sys/auxv.h>

#include <filesystem>

#include "base/error.h"
#include "base/text.h"

namespace tally::gpu {
namespace {

/// The same for both vendors.
constexpr int kOutOfMemory = 2;

/// What a call of that name reaches, from anywhere in the process.
void* global_symbol(std::string_view prefix, std::string_view name) {
  return dlsym(RTLD_DEFAULT, concat(prefix, name).c_str());
}

std::optional<Dl_info> home_of(const void* symbol) {
  Dl_info info{};
  return symbol != nullptr && dladdr(symbol, &info) != 0 ? std::optional(info) : std::nullopt;
}

}  // namespace

std::optional<ReplacedMalloc> ReplacedMalloc::find(std::string_view prefix,
                                                   std::string_view runtime) {
  void* const malloc = global_symbol(prefix, "Malloc");
  void* const free = global_symbol(prefix, "Free");
  const std::optional<Dl_info> home = home_of(malloc);
  if (!home || free == nullptr) return {};
  ReplacedMalloc found;
  found.library_ = std::filesystem::path(home->dli_fname).filename();
  // A program that has the runtime linked into it replaces nothing, if it exports those functions.
  const std::optional<Dl_info> program = home_of(reinterpret_cast<void*>(getauxval(AT_PHDR)));
  const bool in_program = program && program->dli_fbase == home->dli_fbase;
  if (in_program || found.library_.starts_with(runtime)) return {};
  found.prefix_ = prefix;
  found.malloc_ = reinterpret_cast<decltype(malloc_)>(malloc);
  found.free_ = reinterpret_cast<decltype(free_)>(free);
  return found;
}

Address ReplacedMalloc::allocate(Bytes size) const {
  void* base = nullptr;
  check(malloc_(&base, size), "Malloc");
  return reinterpret_cast<Address>(base);
}

void ReplacedMalloc::free(Address base) const {
  check(free_(reinterpret_cast<void*>(base)), "Free");
}

void ReplacedMalloc::check(int status, std::string_view call) const {
  if (status == 0) return;
  // The runtime would report the error again at the program's next check.
  if (void* const take_error = global_symbol(prefix_, "GetLastError")) {
    reinterpret_cast<int (*)()>(take_error)();
  }
  throw Error(status == kOutOfMemory ? Errc::kOutOfMemory : Errc::kDriver,
              concat(prefix_, call, " of ", printable(library_), " failed with error ", status));
}

}  // namespace tally::gpu
