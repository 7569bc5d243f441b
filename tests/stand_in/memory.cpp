#include "tests/stand_in/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

// A failure of the host must not pass for behaviour of the driver.
void host_must(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror((std::string{"stand-in driver: "} + what).c_str());
  std::abort();
}

std::uint64_t whole_pages(std::uint64_t size) {
  return (size + host_page() - 1) / host_page() * host_page();
}

bool allows(const Mapping& mapping, int device, bool writes) {
  const Allocation& allocation = *mapping.allocation;
  if (allocation.kind == Kind::kPinned) return true;
  if (allocation.kind == Kind::kSegment) {
    return allocation.device == device || device_at(device).peers.contains(allocation.device);
  }
  const auto right = mapping.rights.find(device);
  return right != mapping.rights.end() &&
         (!writes || right->second == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

}  // namespace

std::uint64_t host_page() {
  return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

CUdeviceptr reserve_addresses(CUdeviceptr address, std::uint64_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != 0 ? MAP_FIXED : 0);
  void* const base = mmap(reinterpret_cast<void*>(address), size, PROT_NONE, flags, -1, 0);
  return base == MAP_FAILED ? 0 : reinterpret_cast<CUdeviceptr>(base);
}

void free_addresses(CUdeviceptr address, std::uint64_t size) {
  if (size != 0) host_must(munmap(reinterpret_cast<void*>(address), size) == 0, "munmap");
}

void set_host_access(const Mapping& mapping, bool allowed) {
  host_must(mprotect(reinterpret_cast<void*>(mapping.address), mapping.allocation->size,
                     allowed ? PROT_READ | PROT_WRITE : PROT_NONE) == 0,
            "mprotect");
}

// Punches no holes, since after a fork the file is still the parent's.
Memory::~Memory() {
  for (const auto& [address, mapping] : mappings) {
    const Allocation& allocation = *mapping.allocation;
    if (allocation.kind != Kind::kVirtual) free_addresses(address, allocation.size);
  }
  for (const auto& [address, size] : reservations) free_addresses(address, size);
  if (file >= 0) close(file);
}

std::shared_ptr<Allocation> Memory::allocate(Kind kind, int device, std::uint64_t size) {
  constexpr std::uint64_t kPinnedLimit = std::uint64_t{1} << 38;
  std::uint64_t& used = kind == Kind::kPinned ? pinned : held[device];
  const std::uint64_t limit = kind == Kind::kPinned ? kPinnedLimit : state().config.memory;
  refuse_if(size > limit - used, CUDA_ERROR_OUT_OF_MEMORY);
  if (file < 0) file = memfd_create("stand-in driver", MFD_CLOEXEC);
  host_must(file >= 0, "memfd_create");
  const Allocation allocation{fresh_id(), kind, device, size, file_size_, 1};
  file_size_ += whole_pages(size);
  host_must(ftruncate(file, static_cast<off_t>(file_size_)) == 0, "ftruncate");
  used += size;
  return std::make_shared<Allocation>(allocation);
}

void Memory::release(Allocation& allocation) {
  if (--allocation.references > 0) return;
  (allocation.kind == Kind::kPinned ? pinned : held[allocation.device]) -= allocation.size;
  host_must(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                      static_cast<off_t>(allocation.file_offset),
                      static_cast<off_t>(whole_pages(allocation.size))) == 0,
            "fallocate");
}

CUdeviceptr Memory::map(const std::shared_ptr<Allocation>& allocation, CUdeviceptr address) {
  const bool placed = allocation->kind == Kind::kVirtual;
  void* const base =
      mmap(reinterpret_cast<void*>(address), allocation->size,
           placed ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_SHARED | (placed ? MAP_FIXED : 0), file,
           static_cast<off_t>(allocation->file_offset));
  host_must(base != MAP_FAILED, "mmap");
  address = reinterpret_cast<CUdeviceptr>(base);
  mappings.emplace(address, Mapping{address, allocation, {}});
  ++allocation->references;
  return address;
}

void Memory::unmap(CUdeviceptr address) {
  const auto node = mappings.extract(address);
  Allocation& allocation = *node.mapped().allocation;
  if (allocation.kind == Kind::kVirtual) {
    host_must(reserve_addresses(address, allocation.size) != 0, "mmap");
  } else {
    free_addresses(address, allocation.size);
  }
  release(allocation);
}

Mapping* Memory::mapping_at(CUdeviceptr address) {
  const auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return nullptr;
  Mapping& mapping = std::prev(next)->second;
  return address < mapping.end() ? &mapping : nullptr;
}

bool Memory::any_mapped(CUdeviceptr address, std::uint64_t size) {
  const auto next = mappings.upper_bound(address);
  return mapping_at(address) != nullptr || (next != mappings.end() && next->first - address < size);
}

std::optional<Buffer> Memory::resolve(int device, CUdeviceptr address, std::uint64_t size,
                                      bool writes) {
  Buffer buffer{address, size, writes, {}};
  for (std::uint64_t left = size; left > 0;) {
    const Mapping* mapping = mapping_at(address);
    if (mapping == nullptr || !allows(*mapping, device, writes)) return std::nullopt;
    const std::uint64_t part = std::min<std::uint64_t>(left, mapping->end() - address);
    // Segments are neighbours only by accident, so no buffer may run from one into the next.
    if (part != size && mapping->allocation->kind != Kind::kVirtual) return std::nullopt;
    buffer.extents.push_back({mapping->allocation, address - mapping->address, address, part});
    address += part;
    left -= part;
  }
  return buffer;
}

void Memory::read(const Buffer& buffer, const Chunk& consume) {
  transfer(buffer, false, consume);
}

void Memory::write(const Buffer& buffer, const Chunk& produce) {
  transfer(buffer, true, produce);
}

void Memory::transfer(const Buffer& buffer, bool to_file, const Chunk& visit) {
  std::uint8_t* const data = scratch_.data();
  for (const Extent& extent : buffer.extents) {
    if (extent.allocation->references == 0) continue;
    for (std::uint64_t done = 0; done < extent.size; done += scratch_.size()) {
      const std::size_t size = std::min(scratch_.size(), extent.size - done);
      const auto at = static_cast<off_t>(extent.allocation->file_offset + extent.offset + done);
      if (!to_file) host_must(pread(file, data, size, at) == static_cast<ssize_t>(size), "pread");
      visit(extent.address - buffer.address + done, data, size);
      if (to_file) host_must(pwrite(file, data, size, at) == static_cast<ssize_t>(size), "pwrite");
    }
  }
}

}  // namespace stand_in::detail
