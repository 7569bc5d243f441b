// A file or standard input, gzipped or not, as bytes or as lines of text.
#pragma once

#include <iconv.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace tally {

/// Where a reader has got to, for its error messages.
struct FilePlace {
  std::string file;
  std::uint64_t line = 0;  ///< 0 if there is none.
  /// In a file without lines: what is being read, and its number.
  std::string part;
  std::uint64_t number = 0;

  /// Throws TraceError.
  [[noreturn]] void fail(std::string_view cause) const;
};

class Input {
 public:
  /// "-" is standard input.
  explicit Input(const std::string& path);
  ~Input();

  /// All that is buffered, which is at least `count` bytes unless the input ends first. Valid until
  /// the next call.
  std::string_view peek(std::size_t count) {
    if (buffer_.size() - position_ < count) refill(count);
    return {buffer_.data() + position_, buffer_.size() - position_};
  }

  void skip(std::size_t count) { position_ += count; }
  std::uint64_t offset() const { return total_ - (buffer_.size() - position_); }
  FilePlace& place() { return place_; }

 private:
  class Source;

  void refill(std::size_t count);

  FilePlace place_;
  std::unique_ptr<Source> source_;
  std::string buffer_;
  std::size_t position_ = 0;
  std::uint64_t total_ = 0;
};

/// UTF-8, or UTF-16 that begins with a byte-order mark, with any line ending.
class LineReader {
 public:
  explicit LineReader(Input& input);

  /// The next line, valid until the next call, or nothing at the end.
  std::optional<std::string_view> next();
  /// Whether the line last given had a line ending.
  bool ended() const { return ended_; }

 private:
  struct CloseDecoder {
    void operator()(iconv_t decoder) const { iconv_close(decoder); }
  };

  void open_decoder(const char* encoding);
  bool refill();
  void decode(std::string_view raw);

  Input& input_;
  std::unique_ptr<std::remove_pointer_t<iconv_t>, CloseDecoder> utf16_;  // null for UTF-8
  std::string text_;
  std::size_t position_ = 0;
  bool after_return_ = false;
  bool ended_ = true;
};

}  // namespace tally
