// The boards in Prometheus's text format, for a node exporter's text file.
#pragma once

#include <span>
#include <string>

#include "process/watch/board_folder.h"

namespace tally {

std::string as_prometheus(std::span<const BoardCopy> boards);

}  // namespace tally
