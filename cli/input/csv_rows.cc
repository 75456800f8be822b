#include "cli/input/csv_rows.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cli/input/items.h"

namespace towline::cli {
namespace {

constexpr absl::string_view kOrQuotesAreText = ", or give --quotes text if quotes are plain text";

}  // namespace

absl::string_view CsvCell::trimmed() const {
  return quoted ? absl::string_view(text) : absl::StripAsciiWhitespace(text);
}

size_t CsvRow::filled() const {
  return absl::c_count_if(cells, [](const CsvCell& cell) { return !cell.empty(); });
}

size_t CsvRow::used() const {
  size_t count = cells.size();
  while (count > 0 && cells[count - 1].empty()) --count;
  return count;
}

bool CsvRow::has_bare_quote() const {
  return absl::c_any_of(
      cells, [](const CsvCell& cell) { return !cell.quoted && absl::StrContains(cell.text, '"'); });
}

CsvRows::CsvRows(char delimiter, bool quoting) : delimiter_(delimiter), quoting_(quoting) {}

std::optional<CsvRow> CsvRows::Add(const InputLine& line) {
  if (in_quotes_) {
    absl::StrAppend(&row_.cells.back().text, line.break_before);
  } else {
    row_.line = line.number;
    row_bytes_ = 0;
  }
  row_bytes_ += line.text.size() + 1;
  if (row_bytes_ > kMaxItemBytes) {
    return Fail(absl::StrCat("begins a row of over ", kMaxItemBytes / kMiB,
                             " MiB; is a quote not closed?"));
  }
  for (absl::string_view rest = line.text;; rest.remove_prefix(1)) {
    if (!(in_quotes_ ? TakeQuoted(rest) : TakeCell(rest))) {
      return Fail(absl::StrCat(
          row_.line == line.number
              ? "has a stray quote inside quotes"
              : absl::StrCat("opens a quote that is not closed properly by line ", line.number),
          "; write a value's own quotes as \"\"", kOrQuotesAreText));
    }
    if (row_.cells.size() > kMaxFields) {
      return Fail(absl::StrCat("has over ", kMaxFields, " fields"));
    }
    if (rest.empty()) break;
  }
  if (in_quotes_) return std::nullopt;
  CsvRow row = std::exchange(row_, {});
  return row.used() == 0 ? std::nullopt : std::optional(std::move(row));
}

std::optional<CsvRow> CsvRows::Finish() {
  if (!in_quotes_) return std::nullopt;
  return Fail(absl::StrCat("opens a quote that is never closed; close it", kOrQuotesAreText));
}

bool CsvRows::TakeCell(absl::string_view& rest) {
  const absl::string_view bare = rest.substr(0, rest.find(delimiter_));
  const bool indented = absl::StartsWith(bare, " ");
  if (absl::string_view inside = SkipSpaces(rest); quoting_ && absl::ConsumePrefix(&inside, "\"")) {
    row_.cells.push_back({.quoted = true, .indented = indented});
    if (TakeQuoted(inside)) {
      rest = inside;
      return true;
    }
    // In `"Heroes" (live)` the quotes are text. In `"a, b" c` and `"say "hi""` they may not be.
    const bool closed_in_cell = rest.size() - inside.size() <= bare.size();
    if (!closed_in_cell || absl::EndsWith(absl::StripAsciiWhitespace(bare), "\"")) return false;
    row_.cells.pop_back();
  }
  row_.cells.push_back({.text = std::string(bare), .indented = indented});
  rest.remove_prefix(bare.size());
  return true;
}

bool CsvRows::TakeQuoted(absl::string_view& rest) {
  std::string& text = row_.cells.back().text;
  while (true) {
    const size_t quote = rest.find('"');
    absl::StrAppend(&text, rest.substr(0, quote));
    in_quotes_ = quote == absl::string_view::npos;
    rest.remove_prefix(in_quotes_ ? rest.size() : quote + 1);
    if (!absl::ConsumePrefix(&rest, "\"")) break;
    text += '"';
  }
  rest = SkipSpaces(rest);
  return rest.empty() || rest.front() == delimiter_;
}

absl::string_view CsvRows::SkipSpaces(absl::string_view text) const {
  while (!text.empty() && text.front() != delimiter_ && absl::ascii_isblank(text.front())) {
    text.remove_prefix(1);
  }
  return text;
}

CsvRow CsvRows::Fail(std::string problem) {
  in_quotes_ = false;
  return {.line = std::exchange(row_, {}).line, .problem = std::move(problem)};
}

}  // namespace towline::cli
