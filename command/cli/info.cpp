#include "command/cli/info.h"

#include <gnu/libc-version.h>

#include <functional>

#include "allocator/mode.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/hip/hip_backend.h"
#include "backends/sim/sim_backend.h"
#include "base/text.h"
#include "process/host/host_program.h"

namespace tally {
namespace {

std::string describe_device(Backend& backend, Device device, Mode wanted) {
  const DeviceInfo info = backend.describe(device.index);
  const auto mode = [&](bool reports_peer_access) {
    try {
      return choose_mode(backend, device, wanted, {reports_peer_access, find_exporter()}).text();
    } catch (const Error& error) {
      return concat("cannot be opened: ", error.what());
    }
  };
  const std::string direct = mode(true);
  const std::string through_c = mode(false);
  return concat("  device ", device.index, ": ", printable(info.name), ", ",
                format_bytes(info.memory), "\n    ", direct, "\n",
                through_c == direct ? "" : concat("    through the C ABI, ", through_c, "\n"));
}

std::string describe_backend(std::string_view name, Mode wanted,
                             const std::function<std::unique_ptr<Backend>()>& make) {
  try {
    const std::unique_ptr<Backend> backend = make();
    const int count = backend->device_count();
    std::string text = concat(name, ": ", count, count == 1 ? " device\n" : " devices\n");
    for (int index = 0; index < count; ++index) {
      text += describe_device(*backend, {backend->type(), index}, wanted);
    }
    return text;
  } catch (const Error& error) {
    return concat(name, ": not available: ", error.what(), "\n");
  }
}

Row row_of(const char* vendor, const VendorVersions& versions) {
  return {vendor, versions.built.empty() ? "none" : versions.built,
          versions.running.empty() ? "none" : versions.running};
}

}  // namespace

std::string describe_machine(const Settings& settings) {
  const std::vector<Row> versions{
      {"", "built with", "running with"},
      row_of("CUDA", cuda_versions()),
      row_of("HIP", hip_versions()),
      {"glibc", concat(__GLIBC__, ".", __GLIBC_MINOR__), gnu_get_libc_version()}};
  return concat(
      "tallyalloc ", TALLY_VERSION, "\n\n", format_table(versions, wants_colour(stdout)), "\n",
      describe_backend("cuda", settings.mode, make_cuda_backend),
      describe_backend("hip", settings.mode, make_hip_backend),
      describe_backend("cpu", settings.mode, make_cpu_backend),
      describe_backend("sim", settings.mode, [] { return std::make_unique<SimBackend>(); }),
      "\nsettings: ", printable(settings.text()), "\n");
}

}  // namespace tally
