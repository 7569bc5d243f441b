// Physical memory and the addresses it appears at. Every allocation is a stretch of an arena,
// so aliases are real and any number of handles costs one descriptor.
// Invariant: mappings never overlap, and an allocation has pages, and counts as held by the process
// that made it, exactly while it has references here or holders elsewhere.
// Lock: the caller holds the stand-in's lock.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tests/stand_in/arena.h"

namespace stand_in::detail {

inline bool on_host(Kind kind) {
  return kind == Kind::kPinned || kind == Kind::kRegistered;
}

struct Allocation {
  std::uint64_t id;
  Kind kind;
  int device;  // for pinned memory, the one whose context allocated it
  std::uint64_t size;
  std::uint64_t file_offset;
  int references = 0;  // its handles and its mappings
  bool exportable = false;
  bool rdma = false;
  std::shared_ptr<Arena> arena;  // null for registered memory, and once the pages are gone
  std::optional<Label> label;    // once shared
  bool imported = false;
  CUdeviceptr opened_at = 0;  // for an imported segment
  bool host_page = false;     // virtual memory that is located on the host
  int numa_node = 0;          // of such a page
};

struct Mapping {
  CUdeviceptr address;
  std::shared_ptr<Allocation> allocation;
  std::map<int, CUmemAccess_flags> rights;  // by device, for virtual memory
  CUmemGenericAllocationHandle handle = 0;  // that virtual memory was mapped by
  int opens = 0;                            // of an imported segment

  CUdeviceptr end() const { return address + allocation->size; }
};

// The part of a buffer that lies in one mapping.
struct Extent {
  std::shared_ptr<Allocation> allocation;
  std::uint64_t offset;
  CUdeviceptr address;
  std::uint64_t size;
  bool operator==(const Extent&) const = default;
};

// What a kernel or a copy reads or writes, tied to the physical bytes behind it at launch.
struct Buffer {
  int device;  // whose rights count
  CUdeviceptr address;
  std::uint64_t size;
  bool writes;
  std::vector<Extent> extents;
  bool operator==(const Buffer&) const = default;
};

class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Returns it with one reference, or refuses the call as out of memory.
  std::shared_ptr<Allocation> allocate(Kind kind, int device, std::uint64_t size,
                                       bool host_page = false);
  void release(Allocation& allocation);
  std::uint64_t held(int device);

  // Invalid if the process is out of descriptors.
  Descriptor export_descriptor(const std::shared_ptr<Allocation>& allocation);
  // Adds a reference. All imports of one allocation give one object, so races among them are seen.
  std::shared_ptr<Allocation> import(int exported, const Label& label);

  // Virtual memory goes to `address` with no rights, and registered memory is there already. A
  // segment finds its own place.
  CUdeviceptr map(const std::shared_ptr<Allocation>& allocation, CUdeviceptr address = 0);
  void unmap(CUdeviceptr address);

  Mapping* mapping_at(CUdeviceptr address);
  bool any_mapped(CUdeviceptr address, std::uint64_t size);
  // Whether the range lies inside one reservation.
  bool reserved(CUdeviceptr address, std::uint64_t size) const;
  // Empty unless the device has the right to every byte.
  std::optional<Buffer> resolve(int device, CUdeviceptr address, std::uint64_t size, bool writes);

  // Both go through the file in chunks, and skip freed pages, so that work whose memory was taken
  // away is a violation and not a crash. `position` counts from the start of the buffer.
  using Chunk = std::function<void(std::uint64_t position, std::uint8_t* data, std::size_t size)>;
  void read(const Buffer& buffer, const Chunk& consume);
  void write(const Buffer& buffer, const Chunk& produce);

  std::map<CUdeviceptr, std::uint64_t> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  // A retained handle appears once more.
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
  std::uint64_t pinned = 0;

 private:
  void transfer(const Buffer& buffer, bool to_file, const Chunk& visit);
  std::uint64_t& usage(bool host, int device);
  // Forgets an allocation with no references, unless it is ours and another process still holds it.
  void retire(Allocation& allocation);
  void retire_abandoned();

  std::shared_ptr<Arena> arena_;
  std::map<int, std::uint64_t> held_;
  // By arena and label, so that one arena's allocations are neighbours.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::shared_ptr<Allocation>> shared_;
  std::vector<std::uint8_t> scratch_ = std::vector<std::uint8_t>(std::size_t{64} << 10);
};

// Inaccessible address space, at `address` or, given 0, anywhere. Returns 0 if there is none.
CUdeviceptr reserve_addresses(CUdeviceptr address, std::uint64_t size);
void free_addresses(CUdeviceptr address, std::uint64_t size);
void set_host_access(const Mapping& mapping, bool allowed);

}  // namespace stand_in::detail
