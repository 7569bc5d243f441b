// Finds the line of the user's own code that a thread is allocating for.
#include <algorithm>
#include <atomic>
#include <bit>
#include <filesystem>
#include <tuple>

#include "python/native/bindings.h"
#include "python/native/frames.h"
#include "python/native/sites.h"
#include "python/native/thread_readers.h"

namespace tally::python {
namespace {

#if TALLY_READS_FRAMES

/// Whose code a frame runs. The later kinds tell the user more.
enum class Owner : std::uint8_t { kModuleCall, kRuntime, kLibrary, kUser };

/// Set before the first search, and never changed or destroyed.
struct Folders {
  std::vector<std::string> runtime;  // of Python, torch and this package
  std::vector<std::string> roots;    // which are cut from the start of a path
};
std::atomic<const Folders*> folders = nullptr;

/// Where the thread that is running a backward pass called it. Autograd's threads have no frames.
std::atomic<Site> backward_site = nullptr;

constexpr std::array<std::string_view, 2> kPackageFolders{"/site-packages/", "/dist-packages/"};
constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;

std::string text_of(PyObject* text) {
  return std::filesystem::path(letters_of(text)).native();
}

std::optional<std::string_view> inside_package_folder(std::string_view file) {
  for (const std::string_view folder : kPackageFolders) {
    if (const std::size_t at = file.rfind(folder); at != file.npos)
      return file.substr(at + folder.size());
  }
  return {};
}

Owner find_owner(const PyCodeObject& code) {
  const std::string file = text_of(code.co_filename);
  if (file.ends_with("/torch/nn/modules/module.py") &&
      text_of(code.co_name) == "_wrapped_call_impl") {
    return Owner::kModuleCall;
  }
  const auto holds_file = [&](const std::string& folder) { return file.starts_with(folder); };
  const bool generated = file.starts_with("<frozen") || file.starts_with("<eval_with_key") ||
                         file.find("/torchinductor_") != file.npos;
  const std::optional<std::string_view> installed = inside_package_folder(file);
  // The packages are often inside the folder of Python's own library.
  if (installed && !installed->starts_with("torch/") && !installed->starts_with("tallyalloc/")) {
    return Owner::kLibrary;
  }
  return generated || installed || std::ranges::any_of(folders.load()->runtime, holds_file)
             ? Owner::kRuntime
             : Owner::kUser;
}

std::string shortened(const std::string& file) {
  if (const auto installed = inside_package_folder(file)) return std::string(*installed);
  for (const std::string& root : folders.load()->roots) {
    if (file.starts_with(root)) return file.substr(root.size());
  }
  return file;
}

std::uint64_t mixed(std::uint64_t key, std::uint64_t part) {
  return (std::rotl(key, 29) + part) * kOdd;
}

/// No reference to a code object is held, so a later one may get its address, as after a reload.
/// This goes by its contents, whose hashes Python keeps once they have been asked for.
std::uint64_t key_of(const PyCodeObject& code) {
  const Py_hash_t known = reinterpret_cast<PyASCIIObject*>(code.co_filename)->hash;
  const Py_hash_t file = known != -1 ? known : PyUnicode_Type.tp_hash(code.co_filename);
  const auto lines = static_cast<std::uint64_t>(PyBytes_Type.tp_hash(code.co_linetable));
  return mixed(
      mixed(static_cast<std::uint64_t>(file), lines),
      reinterpret_cast<std::uintptr_t>(code.co_name) + static_cast<unsigned>(code.co_firstlineno));
}

/// A thread's innermost frames.
class Stack {
 public:
  static constexpr std::size_t kDeepest = 255;

  explicit Stack(RawFrame* frame) {
    // Kept apart from the members, these stay in registers.
    std::size_t depth = 0;
    std::uint64_t signature = 0;
    for (; frame != nullptr && depth < kDeepest; frame = caller_of(*frame)) {
      frames_[depth++] = frame;
      signature = std::rotl(signature, 7) + position_of(*frame);
    }
    depth_ = depth;
    signature_ = signature * kOdd;
  }

  std::size_t depth() const { return depth_; }
  /// All but certain to differ for stacks that are at other places.
  std::uint64_t signature() const { return signature_; }
  /// Null past the end, and for a frame of the interpreter's own.
  PyCodeObject* code_at(std::size_t at) const {
    return at < depth_ ? code_of(*frames_[at]) : nullptr;
  }
  int offset_at(std::size_t at) const { return offset_in_code(*frames_[at]); }
  /// Stands for a frame's line. 0 if there is no such frame.
  std::uint64_t key_at(std::size_t at) const {
    const PyCodeObject* const code = code_at(at);
    return code != nullptr ? mixed(key_of(*code), static_cast<unsigned>(offset_at(at))) : 0;
  }

  /// For a frame of the kind Owner::kModuleCall.
  PyObject* module_at(std::size_t at) const { return variable_at(*frames_[at], 0); }

 private:
  std::array<RawFrame*, kDeepest> frames_;
  std::size_t depth_ = 0;
  std::uint64_t signature_ = 0;
};

/// What a thread has found out before. Looking at each frame's code again would take longer than
/// all the rest of an allocation.
class Memo {
 public:
  /// The innermost frame of the user's. A job that is all library gets the innermost one of that.
  Site site_of(const Stack& stack) {
    KnownStack& known = stacks_[stack.signature() >> (64 - kSlotBits)];
    if (known.signature != stack.signature() || known.key != key_of_lines(stack, known))
      known = search(stack);
    const bool in_call = known.line != nullptr && known.module_call != nullptr &&
                         stack.code_at(known.module_at) == known.module_call;
    PyObject* const module = in_call ? stack.module_at(known.module_at) : nullptr;
    return module != nullptr ? in_module(known, module) : known.line;
  }

 private:
  static constexpr int kSlotBits = 11;
  static constexpr auto kNowhere = static_cast<std::uint8_t>(Stack::kDeepest);

  struct KnownStack {
    std::uint64_t signature;
    std::uint64_t key;
    Site line;
    const PyCodeObject* module_call;
    std::uint8_t at;
    std::uint8_t library_at;
    std::uint8_t module_at;
  };
  struct KnownCode {
    std::uint64_t code;
    Owner owner;
  };
  struct KnownSite {
    std::uint64_t key;
    Site site;
  };

  static std::uint64_t key_of_lines(const Stack& stack, const KnownStack& known) {
    return mixed(stack.key_at(known.at), stack.key_at(known.library_at));
  }

  Owner owner_of(const PyCodeObject& code) {
    const std::uint64_t key = key_of(code);
    KnownCode& known = codes_[key >> (64 - kSlotBits)];
    if (known.code != key) known = {key, find_owner(code)};
    return known.owner;
  }

  [[gnu::noinline]] KnownStack search(const Stack& stack) {
    KnownStack found{.signature = stack.signature(), .at = kNowhere, .library_at = kNowhere};
    Owner best = Owner::kRuntime;
    const auto depth = static_cast<std::uint8_t>(stack.depth());
    for (std::uint8_t at = 0; at < depth; ++at) {
      const PyCodeObject* const code = stack.code_at(at);
      const Owner owner = code != nullptr ? owner_of(*code) : Owner::kRuntime;
      if (owner > best)
        std::tie(found.library_at, found.at, best) = std::tuple(found.at, at, owner);
      if (owner == Owner::kModuleCall && found.module_call == nullptr)
        std::tie(found.module_at, found.module_call) = std::pair(at, code);
    }
    found.key = key_of_lines(stack, found);
    if (found.at == kNowhere) return found;
    const auto line_at = [&](std::uint8_t at) {
      PyCodeObject* const code = stack.code_at(at);
      return SiteNode{shortened(text_of(code->co_filename)),
                      PyCode_Addr2Line(code, stack.offset_at(at)), text_of(code->co_name)};
    };
    found.line = Sites::instance().line(found.key, [&] {
      SiteNode site = line_at(found.at);
      if (found.library_at == kNowhere) return site;
      const SiteNode library = line_at(found.library_at);
      site.library = concat(library.file, ":", library.line);
      return site;
    });
    return found;
  }

  // The layers of a model all have the same stack.
  Site in_module(const KnownStack& known, PyObject* module) {
    Sites& sites = Sites::instance();
    const PyTypeObject* const kind = Py_TYPE(module);
    const auto id = reinterpret_cast<ModuleTree::Id>(module);
    const std::uint64_t key =
        mixed(mixed(mixed(known.key, id),
                    reinterpret_cast<std::uintptr_t>(kind->tp_name) + kind->tp_version_tag),
              sites.version());
    KnownSite& it = in_modules_[key >> (64 - kSlotBits - 1)];
    if (it.key != key) it = {key, sites.in_module(key, known.line, id, kind->tp_name)};
    return it.site;
  }

  std::array<KnownStack, 1 << kSlotBits> stacks_;
  std::array<KnownCode, 1 << kSlotBits> codes_;
  std::array<KnownSite, 2 << kSlotBits> in_modules_;
};

using LineReaders = ThreadReaders<Memo>;

// Inlined, it would be looked up at each use.
[[gnu::noinline]] Memo& own_memo() {
  thread_local Memo memo;
  return memo;
}

Site find_site() {
  const Site own = LineReaders::read([](const PyThreadState& thread) {
    return own_memo().site_of(Stack(innermost_frame(thread)));
  });
  return own != nullptr ? own : backward_site.load(std::memory_order_relaxed);
}

void set_lines(bool on, const std::vector<std::string>& runtime,
               const std::vector<std::string>& roots) {
  if (folders == nullptr) folders = new Folders{runtime, roots};
  LineReaders::allow(on);
  bridge().scopes().set_site_finder(on ? find_site : nullptr);
}

void set_in_backward(bool inside) {
  backward_site = inside && folders != nullptr ? find_site() : nullptr;
}

#else

void set_lines(bool on, const std::vector<std::string>& /*runtime*/,
               const std::vector<std::string>& /*roots*/) {
  if (on)
    tell_user("this tallyalloc cannot read the frames of Python " PY_VERSION
              ", so blocks will have no lines");
}

void set_in_backward(bool /*inside*/) {}

#endif

}  // namespace

void bind_lines(nb::module_& module) {
  module.def("set_lines", set_lines);
  module.def("set_in_backward", set_in_backward);
  module.def("add_module",
             [](ModuleTree::Id parent, const std::string& name, ModuleTree::Id child) {
               Sites::instance().add_module(parent, name, child);
             });
  module.def("remove_module", [](ModuleTree::Id id) { Sites::instance().remove_module(id); });
}

}  // namespace tally::python
