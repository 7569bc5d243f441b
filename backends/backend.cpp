#include "backends/backend.h"

#include <chrono>
#include <thread>

#include "base/host_memory.h"
#include "base/text.h"

namespace tally {

std::string Backend::try_host_pages(int /*device*/) {
  return concat("the ", to_string(type()), " back end has no pages in host memory");
}

PageHandle Backend::create_host_page(int device, Bytes /*size*/) {
  throw Error(Errc::kDriver, Backend::try_host_pages(device));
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
