#include "accounting/device_shares.h"

#include "base/text.h"

namespace tally {

std::vector<DeviceShares::Part> DeviceShares::parts() const {
  const std::array<std::string_view, kShareFields.size()> labels{
      "live",
      "idle in the cache",
      "idle in the pools of graphs and MemPools",
      "in this process outside tallyalloc (its context, NCCL, libraries)",
      is_divided()
          ? "in the driver or in further processes"
          : "outside tallyalloc (this process's context, NCCL and libraries, or other processes)",
      "free"};
  std::vector<Part> all;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const auto [key, field] = kShareFields[i];
    all.push_back({key, std::string(labels[i]), this->*field});
    for (const Neighbour& it : neighbours) {
      if (field != &DeviceShares::this_process || it.bytes == 0) continue;
      const std::string name = printable(it.name.get());
      all.push_back({kOtherProcess,
                     concat("in process ", it.pid, name.empty() ? "" : concat(" (", name, ")")),
                     it.bytes, &it});
    }
  }
  return all;
}

std::string DeviceShares::text() const {
  std::string list;
  for (const Part& it : parts()) {
    if (it.bytes > 0)
      list += concat(list.empty() ? "" : ", ", format_bytes(it.bytes), " ", it.label);
  }
  return concat("The GPU's ", format_bytes(total), ": ", list, ".");
}

}  // namespace tally
