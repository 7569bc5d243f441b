#include "backends/backend.h"

#include <chrono>
#include <thread>

namespace tally {

Nanos Backend::now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

void Backend::sleep(Nanos duration) {
  std::this_thread::sleep_for(duration);
}

}  // namespace tally
