#include "command/cli/progress_bar.h"

#include <unistd.h>

#include <cstdio>

#include "base/text.h"

namespace tally {
namespace {

constexpr std::size_t kWidth = 30;

}  // namespace

ProgressBar::ProgressBar(const std::string& label)
    : label_(printable(label).substr(0, 36)), terminal_(isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::show(double share_done) {
  const auto now = std::chrono::steady_clock::now();
  if (!terminal_ || now < next_draw_) return;
  next_draw_ = now + std::chrono::milliseconds(100);
  std::string bar(static_cast<std::size_t>(share_done * kWidth), '#');
  bar.resize(kWidth, '.');
  std::fputs(concat("\r", label_, " [", bar, "] ", fixed(100 * share_done, 0), "%").c_str(),
             stderr);
  drawn_ = true;
}

}  // namespace tally
