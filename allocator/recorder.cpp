#include "allocator/recorder.h"

#include <cctype>
#include <cerrno>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

constexpr std::size_t kBufferSize = 64 * kKiB;

/// Percent-encoded, so that no name can end the cell or the line, or be a formula to a spreadsheet.
std::string cell_for(Region region) {
  if (region == nullptr) return "";
  std::string cell;
  for (const char letter : *region) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 128 && (std::isalnum(byte) != 0 || letter == '_')) {
      cell += letter;
    } else {
      cell += {'%', "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16]};
    }
  }
  return cell;
}

}  // namespace

Recorder::Recorder(std::string_view pattern) : file_(pattern) {
  file_.write(
      concat(kTraceMark, kTraceVersion, "\ntime_us,op,id,size,stream,device,thread,pool,region\n"));
}

Recorder::~Recorder() {
  write();
}

void Recorder::observe(const MemoryEvent& event) noexcept {
  const MutexLock lock(buffer_mutex_);
  if (ended_) return;
  if (!attempt([&]() TALLY_REQUIRES(buffer_mutex_) { add_line_for(event); })) ended_ = true;
  if (ended_ || finished_ || buffer_.size() >= kBufferSize) write_due_ = true;
}

void Recorder::add_line_for(const MemoryEvent& event) {
  using Kind = MemoryEvent::Kind;
  switch (event.kind) {
    case Kind::kAllocate:
      ids_by_address_[event.address] = ++last_id_;
      return add_line("alloc",
                      concat(last_id_, ",", event.requested, ",", number_of(event.named.stream)),
                      event);
    case Kind::kFree:
      return add_line("free", concat(ids_by_address_.extract(event.address).mapped(), ",,"), event);
    case Kind::kRecordStream:
      return add_line("record_stream",
                      concat(ids_by_address_.at(event.address), ",,", number_of(event.stream)),
                      event);
    case Kind::kReleaseRequest:
      return add_line("release", ",,", event);
    case Kind::kPoolCreate:
      return add_line("pool_create", ",,", event);
    case Kind::kPoolRelease:
      return add_line("pool_release", ",,", event);
    case Kind::kPause:
      return add_line("pause", concat(",", event.size, ","), event);
    case Kind::kPauseAndDrop:
      return add_line("drop", concat(",", event.size, ","), event);
    case Kind::kResume:
      return add_line("resume", concat(",", event.size, ","), event);
    case Kind::kBringBack:
      return add_line("bring_back", concat(",", event.size, ","), event);
    default:
      return;
  }
}

std::size_t Recorder::number_of(std::uintptr_t stream) {
  return streams_.try_emplace(stream, streams_.size()).first->second;
}

void Recorder::add_line(std::string_view op, const std::string& id_size_stream,
                        const MemoryEvent& event) {
  const auto time = std::chrono::duration_cast<std::chrono::microseconds>(
      std::chrono::steady_clock::now() - start_);
  const std::size_t thread =
      threads_.try_emplace(std::this_thread::get_id(), threads_.size()).first->second;
  const PoolId pool = event.named.pool;
  buffer_ +=
      concat(time.count(), ",", op, ",", id_size_stream, ",", to_string(event.device), ",", thread,
             ",", pool == PoolId::kNone ? "" : concat(static_cast<std::uint64_t>(pool)), ",",
             cell_for(event.named.region), "\n");
}

void Recorder::write() noexcept {
  const MutexLock writing(file_mutex_);
  bool ended = false;
  {
    const MutexLock lock(buffer_mutex_);
    being_written_.swap(buffer_);
    write_due_ = false;
    ended = ended_;
  }
  file_.write(being_written_);
  being_written_.clear();
  // If the trace has ended with its file still open, the host had no memory for a line.
  if (ended) file_.give_up(ENOMEM);
  if (!file_.is_open()) ended_ = true;
}

void Recorder::finish() noexcept {
  {
    const MutexLock lock(buffer_mutex_);
    finished_ = true;
  }
  write();
}

void Recorder::after_fork() noexcept {
  const MutexLock writing(file_mutex_);
  file_.close();
  ended_ = true;
}

}  // namespace tally
