// The exception that the back ends and the allocator throw.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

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
  Error(Errc code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Errc code() const { return code_; }

 private:
  Errc code_;
};

}  // namespace tally
