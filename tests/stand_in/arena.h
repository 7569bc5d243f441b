// The sparse memfd that holds all of one process's allocations, as that process or an importer
// sees it. It starts with a label for each allocation that was ever shared, and the pages follow.
//
// How references cross processes: whoever uses a shared allocation holds a read lock on its label.
// The locks belong to open file descriptions, so the kernel drops them when an exported descriptor
// is closed or a process dies. An exported descriptor is a description of its own, positioned at
// the label. Whoever gets the write lock was the last user, and frees the pages.
//
// Invariant: neither labels nor pages are ever reused.
// Lock: the caller holds the stand-in's lock.
#pragma once

#include <cstdint>
#include <optional>

#include "tests/stand_in/host.h"

namespace stand_in::detail {

enum class Kind { kVirtual, kSegment, kPinned, kRegistered };

struct Label {
  std::uint64_t magic;
  std::uint64_t arena;
  std::uint64_t position;  // of the label itself
  std::uint64_t file_offset;
  std::uint64_t size;
  Kind kind;
  int device;
};

class Arena {
 public:
  Arena();
  // The arena that an exported descriptor leads to. Keeps no hold on that descriptor.
  Arena(int exported, const Label& label);

  // Empty unless the descriptor came from export_descriptor().
  static std::optional<Label> label_of(int exported);

  int file() const { return file_.get(); }
  std::uint64_t token() const { return token_; }

  // Returns the offset of the new pages.
  std::uint64_t grow(std::uint64_t size);
  void discard(std::uint64_t file_offset, std::uint64_t size) const;

  Label add_label(std::uint64_t file_offset, std::uint64_t size, Kind kind, int device);
  // Invalid if the process is out of descriptors.
  Descriptor export_descriptor(const Label& label) const;
  void hold(const Label& label) const;
  bool held_elsewhere(const Label& label) const;
  // Gives up the hold, if any. Returns whether nobody else has one, so that the pages are gone.
  bool let_go(const Label& label) const;

 private:
  static constexpr std::uint64_t kLabelSpace = std::uint64_t{1} << 36;

  Descriptor file_;
  std::uint64_t token_;
  std::uint64_t labels_end_ = 0;
  std::uint64_t pages_end_ = kLabelSpace;
};

std::uint64_t host_page();

}  // namespace stand_in::detail
