// The rows of a CSV file as people save it, with its fields found by the names in its header.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "traces/readers/input.h"

namespace tally {

/// The columns that a reader knows, in lower case. It refers to them by their place in this list.
struct CsvColumns {
  std::span<const std::string_view> names;
  std::size_t required = 0;  ///< This many of the first.
};

class CsvTable {
 public:
  explicit CsvTable(Input& input) : place_(input.place()), lines_(input) {}

  /// Reads up to a header that is of one of `kinds`, and gives which, or nothing if none is near.
  std::optional<std::size_t> find_header(std::span<const CsvColumns> kinds);
  /// The lines above the header.
  const std::vector<std::string>& titles() const { return titles_; }

  /// Moves to the next row that is not blank. False at the end.
  bool next();

  bool has(std::size_t column) const { return positions_[column] != kAbsent; }
  /// Without quotes and surrounding blanks. A doubled quote inside stays doubled.
  std::string_view text(std::size_t column) const {
    return positions_[column] < fields_.size() ? fields_[positions_[column]] : std::string_view();
  }
  /// The same for a field that has to be there.
  std::string_view required(std::size_t column) const;
  std::uint64_t number(std::size_t column) const;
  /// The index of the field among `words`, whatever its case.
  std::size_t one_of(std::size_t column, std::span<const std::string_view> words) const;

  const FilePlace& place() const { return place_; }
  [[noreturn]] void fail(std::string_view cause) const { place_.fail(cause); }
  /// Fails with "COLUMN is 'FIELD', which ...".
  [[noreturn]] void reject(std::size_t column, std::string_view which) const;

 private:
  enum class Split : std::uint8_t { kDone, kOpenQuote, kStrayQuote };

  static constexpr std::size_t kAbsent = std::string_view::npos;

  Split split(std::string_view line);
  bool match_header(const CsvColumns& columns);
  void read_row(std::string_view line);

  FilePlace& place_;
  LineReader lines_;
  std::vector<std::string> titles_;
  char separator_ = ',';
  std::span<const std::string_view> names_;
  std::vector<std::size_t> positions_;
  std::size_t width_ = 0;
  std::size_t narrowest_ = 0;  // of the header and the rows so far
  std::vector<std::string_view> fields_;
  std::string joined_;  // a row of several lines
};

}  // namespace tally
