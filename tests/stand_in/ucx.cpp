// As much of UCX's libuct_cuda.so.0 as H31 in docs/testing.md needs.
#include <cstdlib>
#include <string>

#include "tests/stand_in/control.h"

namespace {

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// UCX_TLS lists the transports to use, or after a ^ those not to. `cuda` stands for all of CUDA's.
bool uses_cuda_ipc() {
  const std::string list = variable("UCX_TLS");
  const bool excludes = list.starts_with('^');
  const std::string names = std::string(",").append(list, excludes ? 1 : 0).append(",");
  const bool named = names.find(",cuda_ipc,") != names.npos || names.find(",cuda,") != names.npos;
  return list.empty() || list == "all" || named != excludes;
}

}  // namespace

#pragma GCC visibility push(default)

/// Whether all of the buffer would arrive. The transport cuda_ipc exports the allocation under the
/// buffer's first byte, and by default that allocation is also what is registered with the network.
extern "C" bool stand_in_ucx_sends_whole(CUdeviceptr buffer, std::size_t size) {
  const auto allocation_at = [](CUdeviceptr address) {
    return stand_in::physical(address).value_or(stand_in::Physical{}).allocation;
  };
  return allocation_at(buffer) == allocation_at(buffer + size - 1) ||
         (!uses_cuda_ipc() && variable("UCX_CUDA_COPY_REG_WHOLE_ALLOC") == "off");
}

#pragma GCC visibility pop
