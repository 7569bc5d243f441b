// Tells which addresses other processes have open, without their having to report back.
//
// A *lease* is an open file description that has a read lock on the byte range with those addresses
// as offsets, in an empty file of the owner's. The kernel drops the lock once the receiver lets go
// of the description, or dies. The receiver holds it through a mapping, which takes no descriptor.
#pragma once

#include <memory>

#include "allocator/heap/range.h"
#include "base/descriptor.h"

namespace tally {

/// The owner's side. Lock: the caller's.
class Leases {
 public:
  Descriptor grant(Span span);
  bool any_on(Span span) const;

 private:
  Descriptor file_;
};

/// The receiver's side: the lease lasts as long as the pointer. A forked child does not hold it.
std::shared_ptr<void> hold_lease(const Descriptor& lease);

}  // namespace tally
