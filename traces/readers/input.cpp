#include "traces/readers/input.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/descriptor.h"
#include "base/text.h"
#include "traces/readers/trace.h"

namespace tally {
namespace {

constexpr unsigned kChunk = 1 << 16;
constexpr std::size_t kLongestLine = kMiB;
constexpr Bytes kLargestInput = 16 * kGiB;
/// Real traces unpack to under 40 times their size, and one byte repeated to about 1000.
constexpr Bytes kMostExpansion = 500;
constexpr Bytes kFreeExpansion = 32 * kMiB;

}  // namespace

void FilePlace::fail(std::string_view cause) const {
  throw TraceError(concat(file, line > 0 ? concat(":", line) : "",
                          part.empty() ? "" : concat(": ", part, " ", number), ": ", cause));
}

/// The file's bytes, unpacked if need be. zlib's gzread() will not do: it takes a damaged member
/// after the first for the end of the file.
class Input::Source {
 public:
  Source(const std::string& path, const FilePlace& place)
      : place_(place),
        file_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (!file_.valid()) place_.fail(concat("cannot open: ", std::strerror(errno)));
    while (unread_.size() < 2 && fetch()) continue;
    packed_ = unread_.starts_with("\x1F\x8B");
    if (packed_ && inflateInit2(&stream_, 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() { inflateEnd(&stream_); }

  /// Up to kChunk bytes, valid until the next call. Empty at the end.
  std::string_view next() {
    while (!unread_.empty() || fetch()) {
      if (!packed_) return std::exchange(unread_, {});
      if (const std::string_view bytes = unpack(); !bytes.empty()) return bytes;
    }
    if (in_member_) place_.fail("the gzip data is cut off");
    return {};
  }

  Bytes consumed() const { return fetched_ - unread_.size(); }

 private:
  bool fetch() {
    const std::size_t kept = unread_.size();  // if any, they are at the front
    const auto got = TEMP_FAILURE_RETRY(read(file_.number(), &raw_[kept], kChunk - kept));
    if (got < 0) place_.fail(concat("cannot read: ", std::strerror(errno)));
    fetched_ += static_cast<Bytes>(got);
    unread_ = {raw_.data(), kept + static_cast<std::size_t>(got)};
    return got > 0;
  }

  std::string_view unpack() {
    if (!in_member_ && unread_.front() == '\0') {  // padding, as tape archives leave
      unread_.remove_prefix(1);
      return {};
    }
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(unread_.data()));
    stream_.avail_in = static_cast<uInt>(unread_.size());
    stream_.next_out = reinterpret_cast<Bytef*>(unpacked_.data());
    stream_.avail_out = kChunk;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status != Z_OK && status != Z_STREAM_END) place_.fail("the gzip data is damaged");
    unread_.remove_prefix(unread_.size() - stream_.avail_in);
    const std::string_view bytes(unpacked_.data(), kChunk - stream_.avail_out);
    in_member_ = status == Z_OK;
    if (!in_member_) inflateReset(&stream_);
    return bytes;
  }

  const FilePlace& place_;
  const Descriptor file_;
  std::string raw_ = std::string(kChunk, '\0');
  std::string unpacked_ = std::string(kChunk, '\0');
  std::string_view unread_;
  Bytes fetched_ = 0;
  z_stream stream_{};
  bool packed_ = false;
  bool in_member_ = false;
};

Input::Input(const std::string& path)
    : place_{.file = path == "-" ? "standard input" : printable(path)},
      source_(std::make_unique<Source>(path, place_)) {}

Input::~Input() = default;

void Input::refill(std::size_t count) {
  buffer_.erase(0, position_);
  position_ = 0;
  while (buffer_.size() < count) {
    const std::string_view more = source_->next();
    if (more.empty()) return;
    buffer_ += more;
    total_ += more.size();
    if (total_ > kLargestInput) place_.fail("the file holds more than 16 GiB");
    if (total_ > kFreeExpansion && total_ / kMostExpansion > source_->consumed()) {
      place_.fail("the gzip data unpacks to over 500 times its size, which no trace does");
    }
  }
}

LineReader::LineReader(Input& input) : input_(input) {
  const std::string_view start = input.peek(4);
  if (start.starts_with("\xEF\xBB\xBF")) {
    input.skip(3);
  } else if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    open_decoder(start[0] == '\xFF' ? "UTF-16LE" : "UTF-16BE");
    input.skip(2);
  }
}

void LineReader::open_decoder(const char* encoding) {
  iconv_t decoder = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(decoder) == -1) {
    input_.place().fail(concat("cannot decode ", encoding, ": ", std::strerror(errno)));
  }
  utf16_.reset(decoder);
}

std::optional<std::string_view> LineReader::next() {
  FilePlace& place = input_.place();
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
  const std::string_view raw = input_.peek(utf16_ ? 4 : 1);  // at least one whole character
  if (raw.empty()) return false;
  if (utf16_) {
    decode(raw);
  } else {
    text_ += raw;
    input_.skip(raw.size());
  }
  return true;
}

void LineReader::decode(std::string_view raw) {
  std::array<char, 4096> decoded;
  char* from = const_cast<char*>(raw.data());
  char* to = decoded.data();
  std::size_t unread = raw.size();
  std::size_t room = decoded.size();
  iconv(utf16_.get(), &from, &unread, &to, &room);
  text_.append(decoded.data(), to);
  input_.skip(raw.size() - unread);
  if (unread == raw.size()) input_.place().fail("the UTF-16 text is damaged or cut off");
}

}  // namespace tally
