// What the fuzzers do with an input. Each ends the process if a promise is broken.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "base/text.h"

namespace tally::fuzz {

/// Tells the formats apart as the command does, so it covers gzip and the CSV trace.
void any_trace(std::string_view bytes);
void minimalloc_problem(std::string_view bytes);
void rmm_log_file(std::string_view bytes);
void snapshot_pickle(std::string_view bytes);
void chrome_json(std::string_view bytes);
/// Both tallyalloc's and PyTorch's.
void settings_text(std::string_view text);

inline void promise(bool kept, const char* what) {
  if (kept) return;
  std::fprintf(stderr, "broken promise: %s\n", what);
  std::abort();
}

/// Whatever the input held, a message is one short line that a terminal can show.
inline void check_message(std::string_view message) {
  promise(printable(message) == message, "a message is printable");
  promise(message.size() < 1000, "a message is short");
}

}  // namespace tally::fuzz
