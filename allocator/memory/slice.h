// The driver time that one call may spend on giving memory back. The rest is left for later calls.
#pragma once

#include <optional>

#include "backends/backend.h"

namespace tally {

class Slice {
 public:
  /// With no length it never ends.
  Slice(Backend& backend, std::optional<Nanos> length) : backend_(backend), length_(length) {}

  /// Asked before each piece of work. The time counts from the first, which is always allowed.
  bool allows_more() {
    if (!length_ || used_up_) return !used_up_;
    const Nanos now = backend_.stopwatch();
    if (!start_) start_ = now;
    used_up_ = now - *start_ >= *length_;
    return !used_up_;
  }

  /// Whether a piece of work has been turned down.
  bool used_up() const { return used_up_; }

 private:
  Backend& backend_;
  const std::optional<Nanos> length_;
  std::optional<Nanos> start_;
  bool used_up_ = false;
};

}  // namespace tally
