// Reads a text file line by line: gzipped or not, UTF-8 or UTF-16, with any line ending.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct gzFile_s;

namespace tally {

class LineReader {
 public:
  /// "-" is standard input.
  explicit LineReader(const std::string& path);

  /// The next line, valid until the next call, or nothing at the end.
  std::optional<std::string_view> next();

  /// Throws TraceError for the line last given.
  [[noreturn]] void fail(std::string_view cause) const;

 private:
  enum class Encoding : std::uint8_t { kUnknown, kBytes, kUtf16Little, kUtf16Big };

  bool refill();
  void decode(std::string_view raw);

  const std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  Encoding encoding_ = Encoding::kUnknown;
  std::string text_;
  std::size_t position_ = 0;
  std::uint64_t line_ = 0;
  bool after_return_ = false;
};

}  // namespace tally
