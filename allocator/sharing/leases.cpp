#include "allocator/sharing/leases.h"

#include <sys/mman.h>

#include <system_error>

#include "base/text.h"

namespace tally {
namespace {

[[noreturn]] void fail_to_track() {
  const std::string cause = std::generic_category().message(errno);
  throw Error(Errc::kDriver, "cannot keep track of shared GPU memory: ", lower(cause));
}

flock lock_on(Span span, short type) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(span.from),
          .l_len = static_cast<off_t>(span.size())};
}

}  // namespace

Descriptor Leases::grant(Span span) {
  if (!file_.valid()) file_ = Descriptor(memfd_create("tallyalloc-leases", MFD_CLOEXEC));
  if (!file_.valid()) fail_to_track();
  Descriptor lease(open(concat("/proc/self/fd/", file_.number()).c_str(), O_RDONLY | O_CLOEXEC));
  const flock lock = lock_on(span, F_RDLCK);
  if (!lease.valid() || fcntl(lease.number(), F_OFD_SETLK, &lock) != 0) fail_to_track();
  return lease;
}

bool Leases::any_on(Span span) const {
  if (!file_.valid()) return false;
  flock lock = lock_on(span, F_WRLCK);
  if (fcntl(file_.number(), F_OFD_GETLK, &lock) != 0) fail_to_track();
  return lock.l_type != F_UNLCK;
}

std::shared_ptr<void> hold_lease(const Descriptor& lease) {
  void* const mapping = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, lease.number(), 0);
  if (mapping == MAP_FAILED) fail_to_track();
  madvise(mapping, 1, MADV_DONTFORK);
  // In a child, the address may be another mapping's by then.
  return {mapping, [owner = getpid()](void* it) {
            if (getpid() == owner) munmap(it, 1);
          }};
}

}  // namespace tally
