#include "bench/readers/input.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "accounting/text.h"
#include "bench/readers/trace.h"

namespace tally {
namespace {

constexpr unsigned kChunk = 1 << 16;
constexpr std::size_t kLongestLine = kMiB;
constexpr Bytes kLargestInput = 16 * kGiB;
/// Real traces unpack to under 40 times their size, and one byte repeated to about 1000.
constexpr Bytes kMostExpansion = 500;
constexpr Bytes kFreeExpansion = 32 * kMiB;

}  // namespace

void Place::fail(std::string_view cause) const {
  throw TraceError(concat(file, line > 0 ? concat(":", line) : "",
                          part.empty() ? "" : concat(": ", part, " ", number), ": ", cause));
}

Input::Input(const std::string& path)
    : place_{.file = path == "-" ? "standard input" : printable(path)},
      file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rb"), gzclose) {
  if (file_ == nullptr) place_.fail(concat("cannot open: ", std::strerror(errno)));
}

std::uint64_t Input::packed_offset() const {
  const auto offset = gzoffset(file_.get());
  return offset < 0 ? kUnlimited : static_cast<std::uint64_t>(offset);  // a pipe has none
}

void Input::refill(std::size_t count) {
  buffer_.erase(0, position_);
  position_ = 0;
  while (buffer_.size() < count) {
    const std::size_t had = buffer_.size();
    buffer_.resize(had + kChunk);
    const int got = gzread(file_.get(), buffer_.data() + had, kChunk);
    const int system_error = errno;
    buffer_.resize(had + static_cast<std::size_t>(std::max(got, 0)));
    total_ += buffer_.size() - had;
    if (total_ > kLargestInput) place_.fail("the file holds more than 16 GiB");
    if (total_ > kFreeExpansion && total_ / kMostExpansion > packed_offset()) {
      place_.fail("the gzip data unpacks to over 500 times its size, which no trace does");
    }
    if (got > 0) continue;
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) place_.fail(concat("cannot read: ", std::strerror(system_error)));
    if (status == Z_BUF_ERROR) place_.fail("the gzip data is cut off");
    if (status != Z_OK) place_.fail("the gzip data is damaged");
    return;
  }
}

LineReader::LineReader(Input& input) : input_(input) {
  const std::string_view start = input.peek(4);
  if (start.starts_with("\xEF\xBB\xBF")) {
    input.skip(3);
  } else if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    low_byte_ = start[0] == '\xFF' ? 0 : 1;
    input.skip(2);
  } else if (start.size() >= 4 && (start[0] == '\0') != (start[1] == '\0') &&
             (start[0] == '\0') == (start[2] == '\0') && (start[1] == '\0') == (start[3] == '\0')) {
    low_byte_ = start[0] == '\0' ? 1 : 0;  // UTF-16 with no mark
  }
}

std::optional<std::string_view> LineReader::next() {
  Place& place = input_.place();
  ++place.line;
  for (;;) {
    if (after_return_ && position_ < text_.size()) {
      if (text_[position_] == '\n') ++position_;
      after_return_ = false;
    }
    const std::string_view rest = std::string_view(text_).substr(position_);
    const auto end = std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; });
    if (end != rest.end()) {
      const std::string_view line(rest.begin(), end);
      after_return_ = *end == '\r';
      position_ += line.size() + 1;
      return line;
    }
    if (rest.size() > kLongestLine)
      place.fail("the line is longer than 1 MiB; is this a text file?");
    if (refill()) continue;
    position_ = text_.size();
    ended_ = false;
    if (!text_.empty()) return text_;
    --place.line;
    return {};
  }
}

bool LineReader::refill() {
  text_.erase(0, position_);
  position_ = 0;
  const std::string_view raw = input_.peek(low_byte_ ? 2 : 1);
  if (!low_byte_) {
    text_ += raw;
    input_.skip(raw.size());
    return !raw.empty();
  }
  if (raw.size() == 1) input_.place().fail("the UTF-16 text is cut off");
  for (std::size_t i = 0; i + 1 < raw.size(); i += 2) {
    const unsigned unit = static_cast<unsigned char>(raw[i + *low_byte_]) |
                          static_cast<unsigned>(static_cast<unsigned char>(raw[i + 1 - *low_byte_]))
                              << 8;
    // Each half of a surrogate pair is spelled on its own, which keeps different names different.
    if (unit >= 0x800) {
      text_ += static_cast<char>(0xE0 | unit >> 12);
      text_ += static_cast<char>(0x80 | (unit >> 6 & 0x3F));
    } else if (unit >= 0x80) {
      text_ += static_cast<char>(0xC0 | unit >> 6);
    }
    text_ += static_cast<char>(unit < 0x80 ? unit : 0x80 | (unit & 0x3F));
    input_.skip(2);
  }
  return !raw.empty();
}

}  // namespace tally
