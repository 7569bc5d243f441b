// A file that is replaced whole or not at all, and gzipped if its name ends in .gz.
#pragma once

#include <span>
#include <string>
#include <string_view>

struct gzFile_s;

namespace tally {

/// Whether the two paths lead to one file, or would. "-" is standard input.
bool same_file(const std::string& one, const std::string& other);

class OutputFile {
 public:
  /// "-" is standard output. Touches nothing yet, but throws Errc::kInvalidArgument if the path
  /// cannot be written or is one of `inputs`.
  OutputFile(const std::string& path, std::span<const std::string> inputs);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // These throw std::system_error.
  void write(std::string_view text);
  void commit();

 private:
  void open();
  [[noreturn]] void fail() const;

  const std::string path_;
  std::string target_;     // empty for what cannot be replaced, such as a pipe
  std::string temporary_;  // while it exists
  gzFile_s* file_ = nullptr;
};

}  // namespace tally
