// What each subcommand does with its arguments. Failures are thrown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tally {

enum Status : std::uint8_t { kDone = 0, kOutOfMemory = 1, kBadInput = 2, kFailure = 3 };

/// As typed. Each subcommand has some of them.
struct Arguments {
  std::vector<std::string> traces;
  std::vector<std::string> conf;
  std::vector<std::string> allocators;
  std::optional<std::string> backend;
  std::optional<std::string> device;
  std::optional<std::string> device_memory;
  std::optional<std::string> prices;
  std::optional<std::string> lag;
  std::optional<std::string> html;
  std::optional<std::string> timeline;
  std::string output = "-";
  std::string loops = "0";
  bool verify = false;
  bool least_cap = false;
  bool json = false;
  bool csv = false;
  bool once = false;
  bool prometheus = false;
};

/// Its statuses are those of doctor::Verdict.
int run_doctor(const Arguments& arguments);
Status run_replay(const Arguments& arguments);
Status run_compare(const Arguments& arguments);
Status run_explain(Arguments arguments);
Status run_convert(const Arguments& arguments);
Status run_top(const Arguments& arguments);
Status run_info(const Arguments& arguments);

}  // namespace tally
