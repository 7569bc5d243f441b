#include "process/ipc/handles.h"

#include <cstring>

#include "base/attempt.h"
#include "base/text.h"
#include "process/ipc/page_channel.h"

namespace tally::ipc {
namespace {

constexpr std::string_view kSegment = "\1c";
constexpr std::string_view kPages = "\1t\2";
/// Old PyTorch, and other programs, send the driver's handle bare.
constexpr std::size_t kBareSize = 64;

Ticket ticket_in(std::string_view handle) {
  Ticket ticket;
  if (!handle.starts_with(kPages) || handle.size() != kPages.size() + sizeof ticket) {
    throw Error(Errc::kInvalidArgument,
                "this IPC handle is damaged, or from another version of tallyalloc; run the same "
                "version at both ends, or set mode=segments in the sender");
  }
  std::memcpy(&ticket, &handle[kPages.size()], sizeof ticket);
  return ticket;
}

}  // namespace

std::string handle_of(Allocator& allocator, const Export& exported) {
  if (!exported.segment.empty()) return concat(kSegment, exported.segment);
  const Ticket ticket = offer(allocator, exported.pages);
  return concat(kPages, std::string_view(reinterpret_cast<const char*>(&ticket), sizeof ticket));
}

std::shared_ptr<void> open_handle(Allocator& allocator, Device device, const std::string& handle) {
  const char letter = handle.size() > 1 ? handle[1] : '\0';
  std::string key = handle;
  Address base = 0;
  const auto imports = [&allocator, device]() -> Imports& {
    return allocator.device(device).imports;
  };
  if (handle.size() == kBareSize || letter == kSegment[1]) {
    if (handle.size() != kBareSize) key.erase(0, kSegment.size());
    base = imports().open_segment(key, key);
  } else if (letter == kPages[1]) {
    const Ticket ticket = ticket_in(handle);
    base =
        imports().open_pages(key, ticket.size, [&](const PageSink& sink) { fetch(ticket, sink); });
  } else {
    return nullptr;
  }
  return {reinterpret_cast<void*>(base),
          [imports, key](void* /*base*/) { attempt([&] { imports().remove_user(key); }); }};
}

}  // namespace tally::ipc
