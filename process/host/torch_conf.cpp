#include "process/host/torch_conf.h"

#include <algorithm>
#include <cstdlib>

#include "base/text.h"

namespace tally {

TorchConf parse_torch_conf(std::string_view text) {
  TorchConf conf;
  while (!text.empty()) {
    // A value in brackets has commas and colons of its own.
    std::size_t end = text.find_first_of(",[");
    if (end != text.npos && text[end] == '[') end = text.find(',', text.find(']', end));
    const std::string_view item = text.substr(0, end);
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    const std::size_t colon = item.find(':');
    if (colon == item.npos) continue;
    conf[lower(trim_blanks(item.substr(0, colon)))] = lower(trim_blanks(item.substr(colon + 1)));
  }
  return conf;
}

TorchConf torch_conf_of_environment() {
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (const char* const text = std::getenv(name)) return parse_torch_conf(text);
  }
  return {};
}

std::optional<bool> expandable_segments(const TorchConf& conf) {
  const auto found = conf.find("expandable_segments");
  if (found == conf.end()) return {};
  return found->second == "true";
}

}  // namespace tally
