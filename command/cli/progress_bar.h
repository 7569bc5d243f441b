// A progress bar on standard error, drawn only on a terminal and wiped when it goes.
#pragma once

#include <chrono>
#include <string>

namespace tally {

class ProgressBar {
 public:
  explicit ProgressBar(const std::string& label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(double share_done);

 private:
  const std::string label_;
  const bool terminal_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace tally
