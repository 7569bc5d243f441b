// Says whether a request failed because of memory that the job's live blocks are not to blame for.
#pragma once

#include <optional>
#include <string>

#include "traces/readers/trace.h"

namespace tally {

struct Crowding {
  std::string verdict;
  std::string advice;
  bool is_leak = false;
};

/// `need` is the live bytes and the request, and `room` what the job could have.
std::optional<Crowding> find_crowding(const Trace& trace, Bytes need, Bytes room);

}  // namespace tally
