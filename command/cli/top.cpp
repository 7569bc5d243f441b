#include "command/cli/top.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>

#include "base/text.h"
#include "command/cli/prometheus.h"
#include "process/watch/board_folder.h"

namespace tally {
namespace top {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;

constexpr std::size_t kSecondsDrawn = 20;
constexpr std::size_t kHoldersShown = 3;
constexpr Nanos kPeriod = 1s;
/// A process answers within half a second, unless it is stopped or has a very large heap.
constexpr Nanos kPatience = 2s;

std::vector<BoardCopy> read_with_holders(const std::filesystem::path& folder) {
  std::map<std::filesystem::path, std::uint64_t> questions;
  for (const BoardCopy& it : live_boards(folder)) questions[it.path] = ask_for_holders(it);
  const auto has_answered = [&](const BoardCopy& it) {
    return it.board->answered >= questions[it.path];
  };
  for (const auto deadline = Clock::now() + kPatience;; std::this_thread::sleep_for(50ms)) {
    std::vector<BoardCopy> boards = live_boards(folder);
    if (std::ranges::all_of(boards, has_answered) || Clock::now() >= deadline) return boards;
  }
}

/// Oldest first.
std::vector<Bytes> history_of(const Board::Row& row, std::size_t most) {
  std::vector<Bytes> levels;
  const std::uint64_t count = std::min<std::uint64_t>(row.seconds, most);
  for (std::uint64_t second = row.seconds - count; second < row.seconds; ++second) {
    levels.push_back(row.history[second % Board::kSeconds]);
  }
  return levels;
}

double driver_seconds(const Board::Row& row) {
  return std::chrono::duration<double>(row.figures.driver_time).count();
}

Json shares_as_json(const DeviceShares& shares) {
  if (shares.total == 0) return {};
  Json parts{{"total", shares.total}, {"other_processes", Json::array()}};
  for (const DeviceShares::Part& it : shares.parts()) {
    if (it.neighbour == nullptr) {
      parts[std::string(it.key)] = it.bytes;
    } else {
      parts["other_processes"].push_back(
          {{"pid", it.neighbour->pid}, {"name", it.neighbour->name.get()}, {"bytes", it.bytes}});
    }
  }
  return parts;
}

std::string as_json(const std::vector<BoardCopy>& boards) {
  Json all = Json::array();
  for (const BoardCopy& process : boards) {
    const std::optional<int> rank = parse_number<int>(process.board->rank.get());
    for (const Board::Row& row : process.live_rows()) {
      const Tally& tally = row.figures.tally;
      Json holders = Json::array();
      for (const Board::Holder& it : row.holders) {
        if (it.blocks > 0)
          holders.push_back({{"name", it.name.get()}, {"bytes", it.bytes}, {"blocks", it.blocks}});
      }
      all.push_back({{"pid", process.board->pid},
                     {"rank", rank ? Json(*rank) : Json()},
                     {"host", process.board->host.get()},
                     {"worker", process.role().is_worker},
                     {"command", process.board->command.get()},
                     {"device", to_string(device_of(row))},
                     {"allocator", row.instance},
                     {"allocated", tally.allocated},
                     {"reserved", tally.reserved},
                     {"peak_allocated", tally.peak_allocated},
                     {"peak_reserved", tally.peak_reserved},
                     {"paused", tally.paused},
                     {"paused_names", row.figures.paused_names.get()},
                     {"overflowed", tally.overflowed},
                     {"releases", tally.releases},
                     {"out_of_memory_errors", tally.out_of_memory_errors},
                     {"driver_seconds", driver_seconds(row)},
                     {"history", history_of(row, Board::kSeconds)},
                     {"holders", holders},
                     {"given_to_others", row.figures.given_to_others},
                     {"waited_for_others_seconds",
                      std::chrono::duration<double>(row.figures.waited_for_others).count()},
                     {"shares", shares_as_json(row.shares)}});
    }
  }
  return all.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

/// Allocated bytes, from 0 up to their peak.
std::string sparkline(const Board::Row& row) {
  constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const auto peak = static_cast<double>(std::max<Bytes>(row.figures.tally.peak_allocated, 1));
  std::string line;
  for (const Bytes level : history_of(row, kSecondsDrawn)) {
    line +=
        kBars.at(static_cast<std::size_t>(std::min(static_cast<double>(level) / peak, 1.0) * 7.5));
  }
  return line;
}

std::string as_table(const std::vector<BoardCopy>& boards, bool colour) {
  std::vector<Row> rows{{"pid", "rank", "device", "allocated", "reserved", "peak", "paused",
                         "overflowed", "releases", "driver"}};
  // For each row, what follows its figures.
  std::vector<std::string> rests{concat("last ", kSecondsDrawn, " s\n")};
  for (const BoardCopy& process : boards) {
    const Role role = process.role();
    bool is_first = true;
    for (const Board::Row& row : process.live_rows()) {
      const Tally& it = row.figures.tally;
      rows.push_back({concat(process.board->pid),
                      concat(printable(role.rank), role.is_worker ? " worker" : ""), label_of(row),
                      format_bytes(it.allocated), format_bytes(it.reserved),
                      format_bytes(it.peak_allocated), format_bytes(it.paused),
                      format_bytes(it.overflowed), concat(it.releases),
                      fixed(driver_seconds(row), 2) + " s"});
      std::string& rest = rests.emplace_back(sparkline(row) + "\n");
      if (std::exchange(is_first, false))
        rest += concat("    ", printable(process.board->command.get()), " [on ",
                       printable(role.host), "]\n");
      if (row.shares.total > 0) rest += concat("    ", row.shares.text(), "\n");
      if (const Bytes given = row.figures.given_to_others; given > 0)
        rest += concat("    given back for others: ", format_bytes(given), "\n");
      if (it.paused > 0)
        rest += concat("    paused: ", printable(row.figures.paused_names.get()), "\n");
      for (const Board::Holder& holder : std::span(row.holders).first(kHoldersShown)) {
        if (holder.blocks == 0) break;
        const std::string size = format_bytes(holder.bytes);
        rest += concat(std::string(excess(16, size.size()), ' '), size, "  ",
                       printable(holder.name.get()), "\n");
      }
    }
  }
  if (rows.size() == 1)
    return "None of your processes is using tallyalloc under `tallyalloc run`, or with top=on.\n";
  std::istringstream lines(format_table(rows, colour, 3));
  std::string text;
  for (const std::string& rest : rests) {
    std::string line;
    std::getline(lines, line);
    text += concat(line, "  ", rest);
  }
  return text;
}

/// Draws over the last screen. Lines are cut off at the terminal's edge, and not wrapped.
std::string as_screen(const std::string& text) {
  winsize window{};
  const int height =
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row > 0 ? window.ws_row : 24;
  std::istringstream lines(text);
  std::string screen = "\x1b[H\x1b[?7l";
  std::string line;
  for (int row = 1; row < height && std::getline(lines, line); ++row)
    screen += concat("\x1b[K", line, "\n");
  return screen + "\x1b[J\x1b[?7h";
}

}  // namespace
}  // namespace top

void show_top(const TopOptions& options, const std::function<void(const std::string&)>& print) {
  const std::filesystem::path folder = board_folder();
  if (options.prometheus) return print(as_prometheus(top::read_with_holders(folder)));
  const bool on_screen = !options.once && !options.json && isatty(STDOUT_FILENO) != 0;
  for (;;) {
    const auto next = top::Clock::now() + top::kPeriod;
    const std::vector<BoardCopy> boards = top::read_with_holders(folder);
    const std::string text =
        options.json ? top::as_json(boards) : top::as_table(boards, wants_colour(stdout));
    print(on_screen ? top::as_screen(text) : text);
    if (options.once) return;
    std::this_thread::sleep_until(next);
  }
}

}  // namespace tally
