#include "allocator/sharing/exports.h"

#include <string_view>

namespace tally {
namespace {

std::uint64_t fingerprint_of(const std::vector<std::uint64_t>& serials) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(serials.data()), serials.size() * sizeof(std::uint64_t)});
}

Descriptor export_page(Sharing& sharing, Device device, PageHandle page) {
  try {
    return sharing.export_page(device.index, page);
  } catch (const Error& error) {
    if (!out_of_descriptors()) throw;
    throw Error(Errc::kDriver, "too many open files: ", error.what());
  }
}

[[noreturn]] void refuse_as_freed() {
  throw Error(
      Errc::kInvalidPointer,
      "the shared block has been freed or paused; keep it alive until the receiver has opened it");
}

}  // namespace

Sharing& sharing_of(const DeviceDriver& driver) {
  driver.refuse_if_forked();
  if (driver.device.is_gpu() && driver.backend.sharing() != nullptr)
    return *driver.backend.sharing();
  throw Error(Errc::kInvalidArgument, "the memory of ", to_string(driver.device),
              " cannot be shared between processes");
}

Export Exports::describe(const Placement& placement, Address address) {
  Sharing& sharing = sharing_of(memory_.driver);
  if (!placement.paged) {
    return {address - placement.base, sharing.export_segment(device_.index, placement.base)};
  }
  const MappingLock mapping(memory_.driver.mapping.lock());
  const PageTable& table = memory_.table;
  const Address first = table.span_at(placement.block.address).from;
  const PageTable::Page* const page = table.find(first);
  if (page == nullptr || page->paused || placement.block.place == Place::kPaused) {
    throw Error(Errc::kInvalidArgument, "a paused block cannot be shared; resume it first");
  }
  if (page->on_host || placement.block.place == Place::kOverflowed) {
    throw Error(Errc::kInvalidArgument,
                "a block that has overflowed to host memory cannot be shared; bring it back first");
  }
  try {
    // A trial export, so that a failure is raised in the sender, whose settings can avoid it.
    export_page(sharing, device_, page->handle);
  } catch (const Error& error) {
    throw Error(error.code(), "cannot export pages (", error.what(),
                "); mode=segments shares memory by legacy IPC instead");
  }
  const Address end = table.span_at(placement.block.address + placement.block.size - 1).to;
  PageRun run{device_, first, end - first};
  run.fingerprint = fingerprint_of(serials(run));
  return {.offset = address - first, .pages = run};
}

void Exports::supply(const PageRun& run, const PageSink& sink) {
  Sharing& sharing = sharing_of(memory_.driver);
  std::vector<std::uint64_t> expected;
  PageFile lease;
  {
    const MappingLock mapping(memory_.driver.mapping.lock());
    expected = serials(run);
    if (expected.empty() || fingerprint_of(expected) != run.fingerprint) refuse_as_freed();
    lease.file = leases_.grant({run.base, run.base + run.size});
  }
  sink(std::move(lease));
  Address at = run.base;
  for (const std::uint64_t serial : expected) {
    PageFile next;
    {
      const MappingLock mapping(memory_.driver.mapping.lock());
      const PageTable::Page* const page = memory_.table.find(at);
      if (page == nullptr || page->serial != serial) refuse_as_freed();
      next = {export_page(sharing, device_, page->handle), page->size};
    }
    at += next.size;
    sink(std::move(next));
  }
}

std::vector<std::uint64_t> Exports::serials(const PageRun& run) const {
  std::vector<std::uint64_t> found;
  Address end = run.base;
  while (end - run.base < run.size) {
    const PageTable::Page* const page = memory_.table.find(end);
    if (page == nullptr || page->paused) return {};
    found.push_back(page->serial);
    end += page->size;
  }
  return found;
}

}  // namespace tally
