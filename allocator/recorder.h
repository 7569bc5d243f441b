// Writes what the allocator is asked to do as a trace of format version 2 (docs/traces.md).
// The job matters more than its trace: once that has begun, a failure ends it and throws nothing.
// Lock: its own, taken with no other held.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "accounting/mutex.h"
#include "allocator/request.h"
#include "backends/backend.h"

namespace tally {

inline constexpr std::string_view kTraceMark = "# tallyalloc trace ";
inline constexpr int kTraceVersion = 2;

class Recorder {
 public:
  /// In `pattern`, %p is the process id, %r the rank and %% a percent sign. Throws
  /// Errc::kBadSetting.
  explicit Recorder(std::string_view pattern);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  void allocated(Address address, Bytes size, Device device, Stream stream, PoolId pool);
  /// Comes before the free itself, as another thread may get the address right after that.
  void freeing(Address address);
  void used(Address address, Stream stream);
  void released(Device device);
  void pool_event(std::string_view op, Device device, PoolId pool);

  /// Writes out what is buffered, and from now on each line at once.
  void finish();

  /// Called in a forked child. The file is the parent's.
  void after_fork();

 private:
  struct Block {
    std::uint64_t id = 0;
    Device device;
  };

  template <typename Step>
  void record(Step step) noexcept;
  std::string stream_number(Stream stream);
  void write(std::string_view op, const std::string& id_size_stream, Device device, PoolId pool);
  void flush();
  void give_up(int error) noexcept;
  void close();

  Mutex mutex_;
  const std::string quoted_path_;
  int file_ = -1;
  std::string buffer_;
  Bytes written_ = 0;
  bool finished_ = false;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::uint64_t last_id_ = 0;
  std::unordered_map<Address, Block> blocks_;
  std::unordered_map<Stream, std::size_t> streams_{{Stream::kDefault, 0}};
  std::unordered_map<std::thread::id, std::size_t> threads_;
};

}  // namespace tally
