#include "process/native_lines.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <unwind.h>

#ifdef TALLY_BACKTRACE_H
#include TALLY_BACKTRACE_H
#endif

#include <map>
#include <memory>
#include <unordered_map>

#include "base/attempt.h"
#include "base/mutex.h"
#include "process/attribution.h"
#include "process/host/host_program.h"

namespace tally {
namespace native_lines {
namespace {

/// Code that allocates on behalf of its caller.
constexpr std::array<std::string_view, 11> kHelperNamespaces{
    "tally::", "std::", "__gnu_cxx::", "thrust::", "cub::", "cuda::",
    "rmm::",   "c10::", "at::",        "torch::",  "Ort::"};
constexpr std::array<std::string_view, 4> kHelperFolders{"include/tallyalloc/", "include/c++/",
                                                         "/thrust/detail/", "/thrust/system/"};

struct Frame {
  std::string function;
  std::string file;
  int line = 0;
};

/// With neither its result nor its arguments, nor those of its templates.
std::string plain_name(const char* symbol) {
  if (symbol == nullptr) return "";
  const bool mangled = std::string_view(symbol).starts_with("_Z");
  const std::unique_ptr<char, void (*)(void*)> full(
      mangled ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr, std::free);
  std::string name;
  int depth = 0;
  for (const char it : std::string_view(full != nullptr ? full.get() : symbol)) {
    const bool is_operator = depth == 0 && name.find("operator") != name.npos;
    if (is_operator && it == '(') break;
    if (!is_operator && (it == '<' || it == '(' || it == '[')) ++depth;
    if (depth == 0) name += it;
    if (!is_operator && (it == '>' || it == ')' || it == ']')) --depth;
  }
  if (name.ends_with(" const")) name.resize(name.rfind(' '));
  name.erase(0, name.rfind(' ', name.find("operator")) + 1);
  // What is left of "(anonymous namespace)::".
  while (name.starts_with("::")) name.erase(0, 2);
  for (std::size_t at = 0; (at = name.find("::::")) != name.npos;) name.erase(at, 2);
  return name;
}

bool is_helper(const Frame& frame) {
  return std::ranges::any_of(kHelperNamespaces,
                             [&](auto it) { return frame.function.starts_with(it); }) ||
         std::ranges::any_of(kHelperFolders,
                             [&](auto it) { return frame.file.find(it) != frame.file.npos; });
}

class Callers {
 public:
  /// The innermost frame that is the program's own.
  Site find() {
    struct Walk {
      Callers& callers;
      Site site = nullptr;
    } walk{*this};
    const auto visit = [](_Unwind_Context* context, void* data) TALLY_NO_LOCK_ANALYSIS {
      auto& [callers, site] = *static_cast<Walk*>(data);
      // The address of the return may belong to the next line.
      const std::uintptr_t address = _Unwind_GetIP(context) - 1;
      const bool worked = attempt([&, &self = callers, &found = site]()
                                      TALLY_NO_LOCK_ANALYSIS { found = self.site_at(address); });
      return worked && site == nullptr ? _URC_NO_REASON : _URC_END_OF_STACK;
    };
    const std::uint64_t loads = library_loads();
    const MutexLock lock(mutex_);
    // A new library may have the addresses of one that has gone.
    if (std::exchange(loads_, loads) != loads) by_address_.clear();
    _Unwind_Backtrace(visit, &walk);
    return walk.site;
  }

 private:
  /// Null inside this library or a helper.
  Site site_at(std::uintptr_t address) TALLY_REQUIRES(mutex_) {
    if (const auto known = by_address_.find(address); known != by_address_.end())
      return known->second;
    Dl_info own{};
    Dl_info place{};
    dladdr(&kHelperFolders, &own);
    if (dladdr(reinterpret_cast<void*>(address), &place) == 0 || place.dli_fbase == own.dli_fbase) {
      return by_address_[address] = nullptr;
    }
    std::vector<Frame> frames = frames_at(address);
    if (frames.empty()) frames.push_back({plain_name(place.dli_sname)});
    const auto frame = std::ranges::find_if_not(frames, is_helper);
    if (frame == frames.end()) return by_address_[address] = nullptr;
    SiteNode site{std::string(file_name_of(frame->file)), frame->line, frame->function};
    site.text =
        site.line > 0 ? concat(site.file, ":", site.line, " in ", site.function) : site.function;
    if (site.text.empty()) {
      site.text = concat(file_name_of(place.dli_fname), "+",
                         hex(address - reinterpret_cast<std::uintptr_t>(place.dli_fbase)));
    }
    return by_address_[address] = &sites_.try_emplace(std::string(site.text), site).first->second;
  }

#ifdef TALLY_BACKTRACE_H
  /// The functions that are inlined there, from the innermost on.
  std::vector<Frame> frames_at(std::uintptr_t address) TALLY_REQUIRES(mutex_) {
    using Frames = std::vector<Frame>;
    const auto ignore = [](void*, const char*, int) {};
    const auto add_line = [](void* list, std::uintptr_t, const char* file, int line,
                             const char* function) {
      if (file == nullptr || function == nullptr) return 0;
      return attempt(
                 [&] { static_cast<Frames*>(list)->push_back({plain_name(function), file, line}); })
                 ? 0
                 : 1;
    };
    const auto add_symbol = [](void* list, std::uintptr_t, const char* symbol, std::uintptr_t,
                               std::uintptr_t) {
      if (symbol != nullptr)
        attempt([&] { static_cast<Frames*>(list)->push_back({plain_name(symbol)}); });
    };
    Frames frames;
    const auto read = [&]() TALLY_REQUIRES(mutex_) {
      if (reader_ != nullptr) backtrace_pcinfo(reader_, address, add_line, ignore, &frames);
      if (reader_ != nullptr && frames.empty())
        backtrace_syminfo(reader_, address, add_symbol, ignore, &frames);
    };
    read();
    // A reader knows only the libraries that were loaded before it, and cannot be destroyed.
    if (frames.empty() && std::exchange(loads_at_reader_, loads_) != loads_) {
      reader_ = backtrace_create_state(nullptr, 0, ignore, nullptr);
      read();
    }
    return frames;
  }

  backtrace_state* reader_ TALLY_GUARDED_BY(mutex_) = nullptr;
  std::uint64_t loads_at_reader_ TALLY_GUARDED_BY(mutex_) = 0;
#else
  static std::vector<Frame> frames_at(std::uintptr_t /*address*/) { return {}; }
#endif

  Mutex mutex_;
  std::uint64_t loads_ TALLY_GUARDED_BY(mutex_) = 0;
  std::unordered_map<std::uintptr_t, Site> by_address_ TALLY_GUARDED_BY(mutex_);
  std::map<std::string, SiteNode> sites_ TALLY_GUARDED_BY(mutex_);
};

Site find_caller() {
  static auto* const callers = new Callers;
  return callers->find();
}

}  // namespace
}  // namespace native_lines

void want_native_lines(bool on) {
  // Python's lines say more, and its package finds those.
  if (dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr) return;
  static auto* const mutex = new Mutex;
  static int allocators = 0;
  const MutexLock lock(*mutex);
  allocators += on ? 1 : -1;
  set_site_finder(allocators > 0 ? native_lines::find_caller : nullptr);
}

}  // namespace tally
