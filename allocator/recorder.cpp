#include "allocator/recorder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "accounting/text.h"

namespace tally {
namespace {

using Guard = std::lock_guard<std::mutex>;

constexpr std::size_t kBufferSize = 64 * kKiB;

std::uint64_t rank() {
  for (const char* name : {"RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    const char* const value = std::getenv(name);
    if (const auto number = parse_number<std::uint64_t>(value != nullptr ? value : ""))
      return *number;
  }
  return 0;
}

std::string expand(std::string_view pattern) {
  std::string path;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view code = pattern.substr(i, 2);
    if (code == "%p") {
      path += concat(getpid());
    } else if (code == "%r") {
      path += concat(rank());
    } else {
      path += pattern[i];
      if (code != "%%") continue;
    }
    ++i;
  }
  return path;
}

std::string last_system_error() {
  return std::generic_category().message(errno);
}

}  // namespace

Recorder::Recorder(std::string_view pattern)
    : path_(expand(pattern)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (file_ < 0) {
    const std::string cause = last_system_error();
    throw Error(Errc::kBadSetting, concat("trace: cannot write ", quote(path_), ": ", cause));
  }
  buffer_ = concat(kTraceMark, kTraceVersion, "\ntime_us,op,id,size,stream,device,thread,pool\n");
  flush();
}

Recorder::~Recorder() {
  attempt([this] { flush(); });
  close();
}

void Recorder::allocated(Address address, Bytes size, Device device, Stream stream, PoolId pool) {
  const Guard guard(mutex_);
  if (file_ < 0) return;
  blocks_[address] = {++last_id_, device};
  write("alloc", concat(last_id_, ",", size, ",", stream_number(stream)), device, pool);
}

void Recorder::freeing(Address address) {
  const Guard guard(mutex_);
  if (const auto block = blocks_.extract(address)) {
    write("free", concat(block.mapped().id, ",,"), block.mapped().device, PoolId::kNone);
  }
}

void Recorder::used(Address address, Stream stream) {
  const Guard guard(mutex_);
  const auto block = blocks_.find(address);
  if (block == blocks_.end()) return;
  write("record_stream", concat(block->second.id, ",,", stream_number(stream)),
        block->second.device, PoolId::kNone);
}

void Recorder::released(Device device) {
  pool_event("release", device, PoolId::kNone);
}

void Recorder::pool_event(std::string_view op, Device device, PoolId pool) {
  const Guard guard(mutex_);
  write(op, ",,", device, pool);
}

void Recorder::finish() {
  const Guard guard(mutex_);
  finished_ = true;
  flush();
}

void Recorder::after_fork() {
  close();
}

std::string Recorder::stream_number(Stream stream) {
  return concat(streams_.try_emplace(stream, streams_.size()).first->second);
}

void Recorder::write(std::string_view op, const std::string& id_size_stream, Device device,
                     PoolId pool) {
  if (file_ < 0) return;
  const auto time = std::chrono::duration_cast<std::chrono::microseconds>(
      std::chrono::steady_clock::now() - start_);
  const std::size_t thread =
      threads_.try_emplace(std::this_thread::get_id(), threads_.size()).first->second;
  buffer_ +=
      concat(time.count(), ",", op, ",", id_size_stream, ",", to_string(device), ",", thread, ",",
             pool == PoolId::kNone ? "" : concat(static_cast<std::uint64_t>(pool)), "\n");
  if (finished_ || buffer_.size() >= kBufferSize) flush();
}

// The job matters more than its trace: after a failure the file is cut back to whole lines, and the
// recording ends.
void Recorder::flush() {
  for (std::string_view rest = buffer_; file_ >= 0 && !rest.empty();) {
    const ssize_t count = ::write(file_, rest.data(), rest.size());
    if (count > 0) {
      rest.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      const std::string cause = last_system_error();
      const bool whole = ftruncate(file_, static_cast<off_t>(written_)) == 0;
      std::fputs(concat("tallyalloc: the trace ", quote(path_), " ends here",
                        whole ? "" : ", perhaps in mid-line", ": ", cause, "\n")
                     .c_str(),
                 stderr);
      close();
    }
  }
  written_ += buffer_.size();
  buffer_.clear();
}

void Recorder::close() {
  if (file_ >= 0) ::close(file_);
  file_ = -1;
}

}  // namespace tally
