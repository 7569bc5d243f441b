// HIP's virtual memory is in beta, and releases of it have had faults that no call reports.
#pragma once

#include <string>

#include "backends/backend.h"

namespace tally::hip {

/// Does on a small scale all that the allocator does with pages, on a stream of its own. Gives the
/// fault that it meets, or nothing. A call that fails is thrown.
std::string find_page_fault(Backend& backend, int device, Bytes granularity);

}  // namespace tally::hip
