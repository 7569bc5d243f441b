// The one exception type of the back ends and the allocator.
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

/// The driver does not know a stream's handle: the stream, or its context, has been destroyed.
class DeadStream : public Error {
 public:
  explicit DeadStream(const std::string& message) : Error(Errc::kDriver, message) {}
};

/// A shortage that concerns pages alone, so that a plain segment may still be had.
class PagesRefused : public Error {
 public:
  explicit PagesRefused(const std::string& message) : Error(Errc::kOutOfMemory, message) {}
};

/// Runs a step whose failure the caller can live with or retry later. Says whether it worked.
template <typename Step>
bool attempt(Step&& step) {
  try {
    step();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace tally
