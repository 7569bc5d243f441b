// The `moves` setting: which idle pages may be mapped at a new address to serve a request.
#pragma once

#include <cstdint>

namespace tally {

enum class Moves : std::uint8_t {
  kOn,
  kCompleted,  ///< Only pages whose queued work has finished.
  kOff,
};

}  // namespace tally
