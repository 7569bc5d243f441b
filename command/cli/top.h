// `tallyalloc top`: the figures of the user's running processes, from their boards.
#pragma once

#include <functional>
#include <string>

namespace tally {

struct TopOptions {
  bool once = false;
  bool json = false;
  bool prometheus = false;  ///< Implies `once`.
};

/// Unless `once` is set, it goes on until the process is interrupted.
void show_top(const TopOptions& options, const std::function<void(const std::string&)>& print);

}  // namespace tally
