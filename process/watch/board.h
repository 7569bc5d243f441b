// A *board* is a small file in shared memory, in which one process keeps its figures for others to
// read: `tallyalloc top` while it runs, and `tallyalloc run` once it has ended, however it ended.
//
// The process maps the file and writes to it. Readers copy it and take no lock, so none can hold
// the process up. A reader may see some figures of one moment and some of the next.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "accounting/device_shares.h"
#include "accounting/ledger.h"
#include "base/fixed_text.h"

namespace tally {

struct Board {
  /// Change it with the layout. A reader leaves the boards of other versions alone.
  static constexpr std::uint64_t kMagic = 0x7A11'B0A2'D000'0003;
  static constexpr std::size_t kSeconds = 60;

  struct Holder {
    FixedText<320> name;
    Bytes bytes = 0;
    std::uint64_t blocks = 0;
  };

  struct Row {
    std::int32_t type = 0;
    std::int32_t index = 0;
    std::uint64_t instance = 0;  ///< 0 for the process-wide allocator.
    std::uint64_t ended = 0;     ///< Its allocator has been destroyed.
    Mirror figures;
    std::uint64_t seconds = 0;
    std::array<Bytes, kSeconds> history{};  ///< Allocated bytes, at `seconds % kSeconds`.
    std::array<Holder, 5> holders{};
    DeviceShares shares;  ///< Found with the holders.
  };

  std::uint64_t magic = 0;
  std::int64_t pid = 0;
  std::int64_t started = 0;  ///< On the monotonic clock.
  std::int64_t is_worker = 0;
  FixedText<32> rank;
  FixedText<80> host;
  FixedText<128> command;
  FixedText<4096> failure_trace;  ///< The path of its trace of an out-of-memory error, if any.
  // Finding the holders takes a walk of the heap, so a reader has to ask, by changing the first of
  // these. The process answers by copying it to the second.
  std::uint64_t question = 0;
  std::uint64_t answered = 0;
  std::uint64_t row_count = 0;
  std::array<Row, 130> rows{};  ///< The file ends after those in use.

  static constexpr std::size_t size_with(std::size_t rows) {
    return offsetof(Board, rows) + rows * sizeof(Row);
  }
};

/// Who a process is in a distributed job.
struct Role {
  std::int64_t pid = 0;
  std::string host;
  std::string rank;  ///< Empty if it has none.
  /// It has only inherited the rank, as a DataLoader's worker does.
  bool is_worker = false;
};

/// From job_rank(), and from TALLYALLOC_RANK_OWNER, which the Python package sets to "PID RANK
/// LOCAL_RANK" in the first process that has those two.
Role own_role();

/// What is printed for one device of a process that has ended. Empty if it was never used.
std::string closing_line(const Role& role, std::string_view device, const Mirror& figures);

}  // namespace tally
