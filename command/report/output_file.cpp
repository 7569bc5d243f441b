#include "command/report/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace tally {
namespace {

std::string folder_of(const std::string& path) {
  return path.find('/') == path.npos ? "./" : path.substr(0, path.rfind('/') + 1);
}

/// With no links in it. The file itself need not exist.
std::string resolved(const std::string& path) {
  std::array<char, PATH_MAX> buffer{};
  if (realpath(path.c_str(), buffer.data()) != nullptr) return buffer.data();
  if (realpath(folder_of(path).c_str(), buffer.data()) == nullptr) return path;
  return concat(buffer.data(), "/", path.substr(path.rfind('/') + 1));
}

}  // namespace

bool same_file(const std::string& one, const std::string& other) {
  struct stat a{};
  struct stat b{};
  const auto look = [](const std::string& path, struct stat& status) {
    return (path == "-" ? fstat(STDIN_FILENO, &status) : stat(path.c_str(), &status)) == 0;
  };
  if (!look(one, a) || !look(other, b)) return resolved(one) == resolved(other);
  return S_ISREG(a.st_mode) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

OutputFile::OutputFile(const std::string& path, std::span<const std::string> inputs) : path_(path) {
  if (path == "-") return;
  const auto refuse = [&](std::string_view why) {
    throw Error(Errc::kInvalidArgument, "cannot write '", printable(path), "': ", why);
  };
  if (path.empty()) refuse("the name is empty");
  for (const std::string& input : inputs) {
    if (same_file(input, path)) refuse("it would overwrite a trace that is being read");
  }
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && S_ISDIR(status.st_mode)) refuse(std::strerror(EISDIR));
  if (exists && access(path.c_str(), W_OK) != 0) refuse(std::strerror(errno));
  if (exists &&
      (!S_ISREG(status.st_mode) || path.starts_with("/dev/std") || path.starts_with("/dev/fd/")))
    return;
  target_ = resolved(path);
  if (access(folder_of(target_).c_str(), W_OK) != 0) refuse(std::strerror(errno));
}

OutputFile::~OutputFile() {
  if (file_ != nullptr) gzclose(file_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void OutputFile::open() {
  int descriptor = -1;
  if (target_.empty()) {
    descriptor =
        path_ == "-" ? dup(STDOUT_FILENO) : ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  } else {
    const std::string name = concat(folder_of(target_), ".tallyalloc-", getpid(), "-",
                                    reinterpret_cast<std::uintptr_t>(this));
    descriptor = ::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor >= 0) temporary_ = name;
    struct stat old{};
    if (descriptor >= 0 && stat(target_.c_str(), &old) == 0) fchmod(descriptor, old.st_mode & 0777);
  }
  if (descriptor < 0) fail();
  file_ = gzdopen(descriptor, path_.ends_with(".gz") ? "wb" : "wbT");
  if (file_ == nullptr) fail();
  gzbuffer(file_, 1 << 17);
}

void OutputFile::write(std::string_view text) {
  if (file_ == nullptr) open();
  if (gzfwrite(text.data(), 1, text.size(), file_) != text.size()) fail();
}

void OutputFile::commit() {
  if (file_ == nullptr) open();
  if (gzclose(std::exchange(file_, nullptr)) != Z_OK) fail();
  if (!target_.empty() && rename(temporary_.c_str(), target_.c_str()) != 0) fail();
  temporary_.clear();
}

void OutputFile::fail() const {
  const int cause = errno;
  throw std::system_error(
      cause, std::generic_category(),
      path_ == "-" ? "cannot write the output" : concat("cannot write '", printable(path_), "'"));
}

}  // namespace tally
