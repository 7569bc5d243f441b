// The bytes that stand for a block in another process.
//
// They start as PyTorch's do, with a version and a letter. A segment's handle is wholly PyTorch's,
// so either end may be running PyTorch's own allocator. Pages have a letter of their own, followed
// by a format number and a Ticket.
#pragma once

#include <memory>
#include <string>

#include "allocator/allocator.h"

namespace tally::ipc {

std::string handle_of(Allocator& allocator, const Export& exported);

/// The mapping lasts as long as the pointer. Null for a kind of handle that is not known here.
std::shared_ptr<void> open_handle(Allocator& allocator, Device device, const std::string& handle);

}  // namespace tally::ipc
