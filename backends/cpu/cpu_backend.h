// Host memory as a device: private anonymous mappings, and one stream whose work is always done.
#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/executor.h"

namespace tally {

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Executor> make_cpu_executor();

}  // namespace tally
