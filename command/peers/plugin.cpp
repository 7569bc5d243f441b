// Anyone's allocator, through the two functions of torch.cuda.memory.CUDAPluggableAllocator.
//
// What it holds is measured from outside. On a GPU that is the fall in free memory. On `sim` it is
// what the plugin takes from the Runtime, and for blocks from anywhere else, such as malloc, every
// 2 MiB page that one of them has ever touched.
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "base/text.h"
#include "command/peers/outside_meter.h"
#include "command/peers/peers.h"
#include "command/peers/runtime.h"

namespace tally {
namespace {

struct Names {
  std::string path;
  std::optional<std::string> allocate;
  std::optional<std::string> free;
};

[[noreturn]] void refuse(const std::string& path, std::string_view cause) {
  throw Error(Errc::kInvalidArgument, "plugin ", quote(path), ": ", cause);
}

/// The functions that a library's file exports under C names.
std::vector<std::string> exported_functions(const char* path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path, "rb"), std::fclose);
  const auto read = [&](auto& into, std::size_t offset) {
    return file && pread(fileno(file.get()), &into, sizeof into, static_cast<off_t>(offset)) > 0;
  };
  std::vector<std::string> names;
  ElfW(Ehdr) header{};
  read(header, 0);
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    ElfW(Shdr) symbols{};
    ElfW(Shdr) strings{};
    if (!read(symbols, header.e_shoff + i * sizeof symbols) || symbols.sh_type != SHT_DYNSYM)
      continue;
    read(strings, header.e_shoff + symbols.sh_link * sizeof strings);
    ElfW(Sym) symbol{};
    for (std::size_t at = 0; at < symbols.sh_size && read(symbol, symbols.sh_offset + at);
         at += sizeof symbol) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF) continue;
      std::array<char, 256> name{};
      read(name, strings.sh_offset + symbol.st_name);
      if (name[0] != '_') names.emplace_back(name.data(), strnlen(name.data(), name.size()));
    }
  }
  return names;
}

/// Fills in the names not given, if the library has one plain pair such as my_malloc and my_free.
void find_names(void* library, Names& names) {
  const link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
  const std::vector<std::string> exported = exported_functions(loaded->l_name);
  const auto only = [&](std::string_view key, std::initializer_list<std::string_view> words) {
    for (const std::string_view word : words) {
      std::vector<std::string> found;
      for (const std::string& name : exported) {
        const std::string plain = lower(name);
        if (plain.ends_with(word) && (key == "free" || plain.find("dealloc") == plain.npos)) {
          found.push_back(name);
        }
      }
      if (found.size() == 1) return found[0];
      if (!found.empty()) break;
    }
    refuse(names.path, concat("cannot tell which is its ", key,
                              " function; name both, as in "
                              "plugin:lib.so:alloc=my_malloc,free=my_free"));
  };
  if (!names.allocate) names.allocate = only("alloc", {"malloc", "alloc", "allocate"});
  if (!names.free) names.free = only("free", {"free", "dealloc", "deallocate"});
}

/// PyTorch calls a plugin with the primary context of the block's device current. The back end has
/// loaded the driver.
void make_current(int device) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto retain =
      reinterpret_cast<int (*)(void**, int)>(dlsym(driver, "cuDevicePrimaryCtxRetain"));
  const auto set = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"));
  void* context = nullptr;
  if (retain == nullptr || set == nullptr || retain(&context, device) != 0 || set(context) != 0) {
    throw Error(Errc::kDriver, "cannot make device ", device, " current");
  }
}

class Plugin final : public ReplayAllocator {
 public:
  Plugin(ReplayMachine& machine, Bytes limit, Names names)
      : backend_(*machine.backend()), path_(names.path) {
    if (machine.simulated()) {
      runtime_.emplace(machine, limit);
    } else {
      for (int device = 0; device < machine.devices(); ++device) {
        free_at_start_.push_back(backend_.free_memory(device));
      }
    }
    // A bare name is a file here before it is one on the library path.
    const bool here = path_.find('/') == path_.npos && access(path_.c_str(), F_OK) == 0;
    void* const library = dlopen(concat(here ? "./" : "", path_).c_str(), RTLD_NOW);
    if (library == nullptr) refuse(path_, printable(dlerror()));
    if (!names.allocate || !names.free) find_names(library, names);
    const auto find = [&](const std::string& name) {
      void* const function = dlsym(library, name.c_str());
      if (function == nullptr) refuse(path_, concat("it has no function ", quote(name)));
      return function;
    };
    allocate_ = reinterpret_cast<decltype(allocate_)>(find(*names.allocate));
    free_ = reinterpret_cast<decltype(free_)>(find(*names.free));
  }

  Address allocate(const Block& block, PoolId /*pool*/) override {
    Address address = 0;
    std::string thrown;
    try {
      call(Call::kMalloc, block,
           [&] { address = allocate_(block.size, block.device, block.stream); });
    } catch (const std::exception& error) {
      thrown = concat(" (", printable(error.what()), ")");
    }
    if (address == 0) fail(block, thrown);
    served_ = true;
    const auto device = static_cast<std::uint8_t>(block.device);
    if (live_.first_in(device, address, block.size) != nullptr) {
      refuse(path_, "it handed out memory that a live block already has");
    }
    live_.add({.address = address, .size = block.size, .device = device});
    if (runtime_ && !runtime_->holds(address)) {
      const Address from = round_down(address, 2 * kMiB);
      touched_.add({.address = from, .size = round_up(address + block.size, 2 * kMiB) - from});
    }
    return address;
  }

  void free(const Block& block) override {
    live_.remove({.address = block.address,
                  .size = block.size,
                  .device = static_cast<std::uint8_t>(block.device)});
    call(Call::kFree, block, [&] { free_(block.address, block.size, block.device, block.stream); });
  }

  void amend(Meter& meter) const override {
    if (!runtime_) {
      meter = outside_.meter();
      return;
    }
    runtime_->amend(meter);
    meter.held += touched_.bytes();
    meter.peak_held += touched_.bytes();
  }

  Counts counts() override {
    return {.flushes = runtime_ ? runtime_->refusals() : 0, .inferred = touched_.bytes() > 0};
  }

 private:
  template <typename Operation>
  void call(Call kind, const Block& block, Operation operation) {
    if (runtime_) {
      runtime_->device = block.device;
      return operation();
    }
    if (std::exchange(current_device_, block.device) != block.device) make_current(block.device);
    outside_.time(kind, operation);
    const Bytes at_start = free_at_start_[static_cast<std::size_t>(block.device)];
    outside_.set_held(block.device, excess(at_start, backend_.free_memory(block.device)));
  }

  [[noreturn]] void fail(const Block& block, const std::string& thrown) const {
    if (runtime_ && !served_ && runtime_->refusals() == 0) {
      refuse(path_,
             concat("its first request failed", thrown,
                    ". Without a GPU a plugin has cudaMalloc and cudaFree, through a shared "
                    "libcudart (nvcc -cudart shared), but no driver API or cudaMallocAsync"));
    }
    throw Error(Errc::kOutOfMemory, "out of memory: a request for ", format_bytes(block.size),
                " failed", thrown);
  }

  Backend& backend_;
  const std::string path_;
  std::optional<Runtime> runtime_;
  Address (*allocate_)(std::size_t, int, Stream) = nullptr;
  void (*free_)(Address, std::size_t, int, Stream) = nullptr;
  bool served_ = false;
  int current_device_ = -1;
  Holdings live_;
  Holdings touched_;
  std::vector<Bytes> free_at_start_;
  OutsideMeter outside_;
};

}  // namespace

AllocatorFactory plugin(const std::string& path, PeerSettings& settings) {
  if (path.empty())
    throw Error(Errc::kInvalidArgument, "plugin needs a library, as in plugin:lib.so");
  return [names = Names{path, settings.take("alloc"), settings.take("free")}](
             ReplayMachine& machine, Bytes limit) {
    return std::make_unique<Plugin>(machine, limit, names);
  };
}

}  // namespace tally
