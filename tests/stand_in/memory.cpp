#include "tests/stand_in/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "tests/stand_in/shared_device.h"
#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

bool allows(const Mapping& mapping, int device, bool writes) {
  const Allocation& allocation = *mapping.allocation;
  if (on_host(allocation.kind)) return true;
  if (allocation.kind == Kind::kSegment) {
    return allocation.device == device || device_at(device).peers.contains(allocation.device);
  }
  const auto right = mapping.rights.find(device);
  return right != mapping.rights.end() &&
         (!writes || right->second == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

}  // namespace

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

// Punches no holes and drops no locks, since after a fork the arenas are still the parent's.
Memory::~Memory() {
  for (const auto& [address, mapping] : mappings) {
    const Kind kind = mapping.allocation->kind;
    if (kind == Kind::kSegment || kind == Kind::kPinned) {
      free_addresses(address, mapping.allocation->size);
    }
  }
  for (const auto& [address, size] : reservations) free_addresses(address, size);
}

std::uint64_t& Memory::usage(bool host, int device) {
  return host ? pinned : held_[device];
}

std::shared_ptr<Allocation> Memory::allocate(Kind kind, int device, std::uint64_t size,
                                             bool host_page) {
  const bool host = host_page || on_host(kind);
  std::uint64_t& used = usage(host, device);
  const std::uint64_t limit = host ? state().config.host_memory : state().config.memory;
  if (size > limit - used) retire_abandoned();
  refuse_if(size > limit - used || (!host && !publish_held(device, used + size, limit)),
            CUDA_ERROR_OUT_OF_MEMORY);
  auto allocation = std::make_shared<Allocation>(Allocation{fresh_id(), kind, device, size, 0, 1});
  allocation->host_page = host_page;
  if (kind != Kind::kRegistered) {
    if (arena_ == nullptr) arena_ = std::make_shared<Arena>();
    allocation->arena = arena_;
    allocation->file_offset = arena_->grow(size);
  }
  used += size;
  return allocation;
}

void Memory::release(Allocation& allocation) {
  if (--allocation.references == 0) retire(allocation);
}

void Memory::retire(Allocation& allocation) {
  if (allocation.label) {
    if (!allocation.arena->let_go(*allocation.label) && !allocation.imported) return;
  } else if (allocation.arena != nullptr) {
    allocation.arena->discard(allocation.file_offset, allocation.size);
  }
  if (!allocation.imported) {
    const bool host = allocation.host_page || on_host(allocation.kind);
    const std::uint64_t left = usage(host, allocation.device) -= allocation.size;
    if (!host) publish_held(allocation.device, left);
  }
  allocation.arena.reset();
  if (allocation.label) shared_.erase({allocation.label->arena, allocation.label->position});
}

// Nothing tells a process that another has let go, so it looks whenever the answer matters.
void Memory::retire_abandoned() {
  for (auto next = shared_.begin(); next != shared_.end();) {
    const std::shared_ptr<Allocation> allocation = (next++)->second;
    if (allocation->references == 0) retire(*allocation);
  }
}

std::uint64_t Memory::held(int device) {
  retire_abandoned();
  return held_[device];
}

Descriptor Memory::export_descriptor(const std::shared_ptr<Allocation>& allocation) {
  if (!allocation->label) {
    const Label label = arena_->add_label(allocation->file_offset, allocation->size,
                                          allocation->kind, allocation->device);
    arena_->hold(label);
    allocation->label = label;
    shared_[{label.arena, label.position}] = allocation;
  }
  return arena_->export_descriptor(*allocation->label);
}

std::shared_ptr<Allocation> Memory::import(int exported, const Label& label) {
  refuse_if(label.device >= state().config.devices, CUDA_ERROR_INVALID_DEVICE);
  const std::pair key{label.arena, label.position};
  if (!shared_.contains(key)) {
    const auto neighbour = shared_.lower_bound({label.arena, 0});
    const bool known = neighbour != shared_.end() && neighbour->first.first == label.arena;
    auto arena = known ? neighbour->second->arena : std::make_shared<Arena>(exported, label);
    shared_[key] = std::make_shared<Allocation>(Allocation{.id = fresh_id(),
                                                           .kind = label.kind,
                                                           .device = label.device,
                                                           .size = label.size,
                                                           .file_offset = label.file_offset,
                                                           .arena = std::move(arena),
                                                           .label = label,
                                                           .imported = true});
  }
  const std::shared_ptr<Allocation>& allocation = shared_[key];
  if (allocation->references++ == 0) allocation->arena->hold(label);
  return allocation;
}

CUdeviceptr Memory::map(const std::shared_ptr<Allocation>& allocation, CUdeviceptr address) {
  if (allocation->kind != Kind::kRegistered) {
    const bool placed = allocation->kind == Kind::kVirtual;
    void* const base =
        mmap(reinterpret_cast<void*>(address), allocation->size,
             placed ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_SHARED | (placed ? MAP_FIXED : 0),
             allocation->arena->file(), static_cast<off_t>(allocation->file_offset));
    host_must(base != MAP_FAILED, "mmap");
    address = reinterpret_cast<CUdeviceptr>(base);
  }
  mappings.emplace(address, Mapping{address, allocation, {}});
  ++allocation->references;
  return address;
}

void Memory::unmap(CUdeviceptr address) {
  const auto node = mappings.extract(address);
  Allocation& allocation = *node.mapped().allocation;
  if (allocation.kind == Kind::kVirtual) {
    host_must(reserve_addresses(address, allocation.size) != 0, "mmap");
  } else if (allocation.kind != Kind::kRegistered) {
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

bool Memory::reserved(CUdeviceptr address, std::uint64_t size) const {
  const auto next = reservations.upper_bound(address);
  return next != reservations.begin() &&
         address - std::prev(next)->first + size <= std::prev(next)->second;
}

std::optional<Buffer> Memory::resolve(int device, CUdeviceptr address, std::uint64_t size,
                                      bool writes) {
  Buffer buffer{device, address, size, writes, {}};
  for (std::uint64_t left = size; left > 0;) {
    const Mapping* mapping = mapping_at(address);
    if (mapping == nullptr || !allows(*mapping, device, writes)) return std::nullopt;
    const std::uint64_t part = std::min<std::uint64_t>(left, mapping->end() - address);
    // Segments are neighbours only by accident, so no buffer may run from one into the next.
    if (part != size && mapping->allocation->kind != Kind::kVirtual) return std::nullopt;
    buffer.extents.push_back({mapping->allocation, address - mapping->address, address, part});
    if (mapping->allocation->host_page != buffer.extents[0].allocation->host_page)
      return std::nullopt;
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
    if (extent.allocation->kind == Kind::kRegistered) {
      visit(0, reinterpret_cast<std::uint8_t*>(extent.address), extent.size);
      continue;
    }
    const int file = extent.allocation->arena->file();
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
