// What the recorder of a trace has noted beside the events.
#pragma once

#include <string>
#include <string_view>

#include "accounting/device_shares.h"
#include "traces/readers/trace.h"

namespace tally {

/// The first of its kind, or null.
const TraceNote* find_note(const Trace& trace, std::string_view op);

/// What keeps that holder's blocks alive, or "".
std::string keeper_of(const Trace& trace, std::uint32_t stack);
/// The same as a sentence, after a blank.
std::string keeper_sentence(const Trace& trace, std::uint32_t stack);

/// Who had the GPU at the failed request. Its total is 0 if the trace does not say.
DeviceShares shares_of(const Trace& trace);

}  // namespace tally
