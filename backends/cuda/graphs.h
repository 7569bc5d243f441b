// What the driver says of a graph that is being captured. See the methods of Backend with these
// names.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/driver.h"

namespace tally::cuda {

std::uint64_t capture_id(Driver& driver, int device, Stream stream);
bool tie_to_graph(Driver& driver, int device, Stream stream, const std::shared_ptr<void>& token);
std::optional<CaptureTail> capture_tail(Driver& driver, int device, Stream stream);
std::vector<GraphNode> dependencies_of(Driver& driver, int device, GraphNode node);

}  // namespace tally::cuda
