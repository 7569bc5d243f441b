// A reader either gives a trace that keeps the invariants of trace.h, or throws TraceError.
#include <sys/mman.h>
#include <zlib.h>

#include <algorithm>
#include <set>

#include "base/descriptor.h"
#include "tests/fuzz/targets.h"
#include "traces/readers/formats.h"

namespace tally::fuzz {
namespace {

/// Of a file in memory that holds `bytes` until the next call.
const std::string& path_to(std::string_view bytes) {
  static const Descriptor file(memfd_create("fuzz input", MFD_CLOEXEC));
  static const std::string path = concat("/proc/self/fd/", file.number());
  promise(pwrite(file.number(), bytes.data(), bytes.size(), 0) == std::ssize(bytes) &&
              ftruncate(file.number(), std::ssize(bytes)) == 0,
          "the input can be written");
  return path;
}

std::string gzip_member(std::string_view bytes) {
  z_stream stream{};
  constexpr int kSmallGzipWindow = 16 + 9;
  deflateInit2(&stream, 1, Z_DEFLATED, kSmallGzipWindow, 1, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
  stream.avail_in = static_cast<uInt>(bytes.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  promise(deflate(&stream, Z_FINISH) == Z_STREAM_END, "the input can be packed");
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

void check_events(const Trace& trace) {
  using Op = TraceEvent::Op;
  std::vector<const TraceEvent*> blocks;  // null once freed
  std::vector<Bytes> live(trace.devices.size());
  std::set<std::pair<std::uint8_t, std::uint32_t>> pools;
  Bytes peak = 0;
  Nanos time{};
  for (const TraceEvent& event : trace.events) {
    promise(std::exchange(time, event.time) <= event.time, "times never fall");
    promise(event.device < trace.devices.size(), "each device has a name");
    const std::pair pool(event.device, event.pool);
    if (event.op == Op::kAlloc) {
      promise(event.block == blocks.size(), "blocks are numbered in order");
      promise(event.pool == 0 || pools.contains(pool), "a block's pool exists");
      promise(event.size <= kUnlimited - live[event.device], "the live bytes do not wrap");
      blocks.push_back(&event);
      peak = std::max(peak, live[event.device] += event.size);
    } else if (event.op == Op::kFree || event.op == Op::kRecordStream) {
      const TraceEvent* const block = event.block < blocks.size() ? blocks[event.block] : nullptr;
      promise(block != nullptr && block->device == event.device, "only live blocks are used");
      if (event.op == Op::kRecordStream) continue;
      live[event.device] -= block->size;
      blocks[event.block] = nullptr;
    } else if (event.op == Op::kPoolCreate) {
      promise(event.pool != 0 && pools.insert(pool).second, "a pool is created once");
    } else if (event.op == Op::kPoolRelease) {
      promise(pools.erase(pool) == 1, "a pool is released once");
    }
  }
  promise(blocks.size() == trace.blocks && peak == trace.device_peak, "the totals are right");
}

void check_stacks(const Trace& trace) {
  const auto exists = [&](std::uint32_t stack) { return stack < trace.stacks.stacks.size(); };
  promise(std::ranges::all_of(trace.block_stacks, exists) &&
              std::ranges::all_of(trace.failures, exists, &FailedRequest::stack) &&
              std::ranges::all_of(trace.notes, exists, &TraceNote::stack),
          "each stack that is named exists");
  for (const Stacks::Stack& stack : trace.stacks.stacks) {
    promise(printable(stack.site) == stack.site, "a site is printable");
    for (const std::uint32_t frame : stack.frames) {
      promise(frame < trace.stacks.frames.size(), "a stack's frames exist");
    }
  }
}

void check_recording(const Trace& trace, const Recording& recording) {
  promise(recording.blocks.size() == trace.blocks, "a recording covers the blocks");
  std::size_t before = 0;
  for (const Recording::Change& change : recording.changes) {
    promise(std::exchange(before, change.before) <= change.before && before <= trace.events.size(),
            "the changes are in order");
    promise(change.holding.device < trace.devices.size() &&
                change.holding.end() >= change.holding.address,
            "a holding is on a device, and does not wrap");
  }
}

void check_trace(const Trace& trace) {
  check_events(trace);
  check_stacks(trace);
  promise(trace.start <= trace.events.size(), "the start is inside the trace");
  if (trace.recording) check_recording(trace, *trace.recording);
  for (const FailedRequest& failure : trace.failures) {
    promise(failure.before <= trace.events.size() && failure.request.device < trace.devices.size(),
            "a failed request is inside the trace");
  }
  for (const std::string& warning : trace.warnings) check_message(warning);
}

template <typename Read>
std::optional<Trace> checked(std::string_view bytes, Read read) {
  const std::string& path = path_to(bytes);
  try {
    Trace trace = read(path);
    check_trace(trace);
    return trace;
  } catch (const TraceError& error) {
    check_message(error.what());
    promise(std::string_view(error.what()).starts_with(path + ":"), "a message names the file");
    return {};
  }
}

void check_table(std::string_view bytes, const CsvColumns& columns, Trace (*read)(CsvTable&)) {
  checked(bytes, [&](const std::string& path) {
    Input input(path);
    CsvTable table(input);
    return table.find_header({&columns, 1}) ? read(table) : Trace{};
  });
}

}  // namespace

// Mutations seldom get past gzip's checksum, so what is accepted is packed here as well: in two
// members, and cut off.
void any_trace(std::string_view bytes) {
  const std::optional<Trace> plain = checked(bytes, read_trace);
  if (!plain || bytes.starts_with("\x1F\x8B")) return;
  const std::size_t hash = std::hash<std::string_view>()(bytes);
  const std::string first = gzip_member(bytes.substr(0, hash % bytes.size()));
  const std::string second = gzip_member(bytes.substr(hash % bytes.size()));
  const std::optional<Trace> packed = checked(first + second, read_trace);
  promise(packed && packed->events == plain->events, "gzip makes no difference");
  promise(!checked(first + second.substr(0, 1 + hash / 7 % (second.size() - 1)), read_trace),
          "gzip data that is cut off is refused");
}

void minimalloc_problem(std::string_view bytes) {
  check_table(bytes, kMinimallocColumns, read_minimalloc);
}

void rmm_log_file(std::string_view bytes) {
  check_table(bytes, kRmmColumns, read_rmm_log);
}

void snapshot_pickle(std::string_view bytes) {
  checked(bytes, [](const std::string& path) {
    Input input(path);
    return read_snapshot(input);
  });
}

void chrome_json(std::string_view bytes) {
  checked(bytes, [](const std::string& path) {
    Input input(path);
    return read_chrome_trace(input);
  });
}

}  // namespace tally::fuzz
