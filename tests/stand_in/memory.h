// Physical memory and the addresses it appears at. Every allocation is a stretch of one sparse
// memfd, so aliases are real and any number of handles costs one descriptor.
// Invariant: mappings never overlap, file offsets are never reused, and an allocation has pages
// and counts as held exactly while it has references.
// Lock: the caller holds the stand-in's lock.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace stand_in::detail {

enum class Kind { kVirtual, kSegment, kPinned };

struct Allocation {
  std::uint64_t id;
  Kind kind;
  int device;  // for pinned memory, the one whose context allocated it
  std::uint64_t size;
  std::uint64_t file_offset;
  int references = 0;  // its handle and its mappings
  bool exportable = false;
  bool rdma = false;
};

struct Mapping {
  CUdeviceptr address;
  std::shared_ptr<Allocation> allocation;
  std::map<int, CUmemAccess_flags> rights;  // by device, for virtual memory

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
  std::shared_ptr<Allocation> allocate(Kind kind, int device, std::uint64_t size);
  void release(Allocation& allocation);

  // Virtual memory goes to `address` with no rights; a segment finds its own place.
  CUdeviceptr map(const std::shared_ptr<Allocation>& allocation, CUdeviceptr address = 0);
  void unmap(CUdeviceptr address);

  Mapping* mapping_at(CUdeviceptr address);
  bool any_mapped(CUdeviceptr address, std::uint64_t size);
  // Empty unless the device has the right to every byte.
  std::optional<Buffer> resolve(int device, CUdeviceptr address, std::uint64_t size, bool writes);

  // Both go through the file in chunks, and skip freed pages, so that work whose memory was taken
  // away is a violation and not a crash. `position` counts from the start of the buffer.
  using Chunk = std::function<void(std::uint64_t position, std::uint8_t* data, std::size_t size)>;
  void read(const Buffer& buffer, const Chunk& consume);
  void write(const Buffer& buffer, const Chunk& produce);

  std::map<CUdeviceptr, std::uint64_t> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
  std::map<int, std::uint64_t> held;
  std::uint64_t pinned = 0;
  int file = -1;

 private:
  void transfer(const Buffer& buffer, bool to_file, const Chunk& visit);

  std::uint64_t file_size_ = 0;
  std::vector<std::uint8_t> scratch_ = std::vector<std::uint8_t>(std::size_t{64} << 10);
};

std::uint64_t host_page();
// Inaccessible address space, at `address` or, given 0, anywhere. Returns 0 if there is none.
CUdeviceptr reserve_addresses(CUdeviceptr address, std::uint64_t size);
void free_addresses(CUdeviceptr address, std::uint64_t size);
void set_host_access(const Mapping& mapping, bool allowed);

}  // namespace stand_in::detail
