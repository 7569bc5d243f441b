// Traces from text, by way of a file.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>

#include "base/text.h"
#include "traces/readers/trace.h"

namespace tally::test {

inline const std::string kHeader = "time_us,op,id,size,stream\n";

struct ScratchFile {
  ScratchFile() = default;
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { std::remove(path.c_str()); }

  const std::string path = concat(testing::TempDir(), "tally-", getpid(), ".csv");
};

inline Trace trace_of(const std::string& text) {
  const ScratchFile file;
  std::ofstream(file.path, std::ios::binary) << text;
  return read_trace(file.path);
}

}  // namespace tally::test
