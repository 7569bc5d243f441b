#include "backends/backend.h"

#include <chrono>
#include <thread>

#include "base/host_memory.h"
#include "base/text.h"

namespace tally {

DevicePass Backend::demand_pass(int device, std::string_view action) {
  if (std::optional<DevicePass> pass = gate_->to_stop_on_request(*this, device))
    return std::move(*pass);
  throw Error(Errc::kCapturing, "cannot ", action,
              " while a graph is being captured, which a wait for the device would break");
}

std::string Backend::try_host_pages(const DevicePass& /*pass*/, int /*device*/) {
  return concat("the ", to_string(type()), " back end has no pages in host memory");
}

PageHandle Backend::create_host_page(int /*device*/, Bytes /*size*/) {
  throw Error(Errc::kDriver, "this back end has no pages in host memory");
}

Bytes Backend::available_on_host() {
  return available_host_memory();
}

Nanos Backend::now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

void Backend::sleep(Nanos duration) {
  std::this_thread::sleep_for(duration);
}

}  // namespace tally
