// The exception that the back ends and the allocator throw.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/text.h"

namespace tally {

enum class Errc : std::uint8_t {
  kOutOfMemory,
  kInvalidArgument,
  kInvalidPointer,  ///< A double free, or a pointer that was never ours.
  kBadSetting,
  kCapturing,  ///< Not possible while a graph is being captured.
  kNoDevice,   ///< No such device, no driver, or a back end that was not built.
  kForked,     ///< A GPU was asked for in a child of the process that opened it.
  kDriver,     ///< Any other failure of the driver, including its shutdown.
};

class Error : public std::runtime_error {
 public:
  /// The message is the parts, joined by concat().
  template <typename... Parts>
  Error(Errc code, const Parts&... parts) : std::runtime_error(concat(parts...)), code_(code) {}
  Errc code() const { return code_; }

 private:
  Errc code_;
};

}  // namespace tally
