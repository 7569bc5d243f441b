// PyTorch's own allocator settings: which of them mean something here.
// Lock: its own, taken with no other held.
#pragma once

#include <optional>
#include <string_view>

namespace tally {

class Allocator;

/// Has the allocator follow a change of expandable_segments.
/// Names on standard error, once each, the keys that have no effect. Without `text`, looks at the
/// environment. Unless `pinned`, the keys for pinned memory still reach PyTorch's own allocator.
void review_torch_settings(Allocator& allocator, std::optional<std::string_view> text, bool pinned);

/// What the latest text to mention expandable_segments said.
std::optional<bool> reviewed_expandable_segments();

}  // namespace tally
