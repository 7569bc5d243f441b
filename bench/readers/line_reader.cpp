#include "bench/readers/line_reader.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "accounting/text.h"
#include "bench/readers/trace.h"

namespace tally {
namespace {

constexpr unsigned kChunk = 1 << 16;
constexpr std::size_t kLongestLine = 1 << 20;

}  // namespace

LineReader::LineReader(const std::string& path)
    : name_(path == "-" ? "standard input" : printable(path)),
      file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rb"), gzclose) {
  if (file_ == nullptr) fail(concat("cannot open: ", std::generic_category().message(errno)));
}

std::optional<std::string_view> LineReader::next() {
  ++line_;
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
    if (rest.size() > kLongestLine) fail("the line is longer than 1 MiB; is this a text file?");
    if (refill()) continue;
    position_ = text_.size();
    if (!text_.empty()) return text_;
    --line_;
    return {};
  }
}

bool LineReader::refill() {
  text_.erase(0, position_);
  position_ = 0;
  std::string raw(kChunk, '\0');
  const int count = gzread(file_.get(), raw.data(), kChunk);
  if (count > 0) {
    decode(std::string_view(raw).substr(0, static_cast<std::size_t>(count)));
    return true;
  }
  const int system_error = errno;
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO)
    fail(concat("cannot read: ", std::generic_category().message(system_error)));
  if (status == Z_BUF_ERROR) fail("the gzip data is cut off");
  if (status != Z_OK) fail("the gzip data is damaged");
  return false;
}

void LineReader::decode(std::string_view raw) {
  if (encoding_ == Encoding::kUnknown) {
    encoding_ = raw.starts_with("\xFF\xFE")   ? Encoding::kUtf16Little
                : raw.starts_with("\xFE\xFF") ? Encoding::kUtf16Big
                                              : Encoding::kBytes;
    if (encoding_ != Encoding::kBytes) raw.remove_prefix(2);
    if (raw.starts_with("\xEF\xBB\xBF")) raw.remove_prefix(3);
  }
  if (encoding_ == Encoding::kBytes) {
    text_ += raw;
    return;
  }
  // Only the last chunk can be short. Nothing that a trace means lies outside ASCII.
  if (raw.size() % 2 != 0) fail("the UTF-16 text is cut off");
  const std::size_t low = encoding_ == Encoding::kUtf16Little ? 0 : 1;
  for (std::size_t i = 0; i < raw.size(); i += 2) {
    const char letter = raw[i + low];
    text_ += raw[i + 1 - low] == 0 && (letter & 0x80) == 0 ? letter : '?';
  }
}

void LineReader::fail(std::string_view cause) const {
  throw TraceError(concat(name_, line_ > 0 ? concat(":", line_) : "", ": ", cause));
}

}  // namespace tally
