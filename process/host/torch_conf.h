// Reads the text of PYTORCH_CUDA_ALLOC_CONF. PyTorch itself says what is wrong with a bad one.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace tally {

/// Values by key, in lower case.
using TorchConf = std::map<std::string, std::string>;

TorchConf parse_torch_conf(std::string_view text);
/// From the first of PyTorch's variables that is set.
TorchConf torch_conf_of_environment();

std::optional<bool> expandable_segments(const TorchConf& conf);

}  // namespace tally
