// FormatTable, of terminal.h.

#include <algorithm>
#include <clocale>
#include <cwchar>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "cli/shell/terminal.h"

namespace towline::cli {
namespace {

using Row = std::vector<std::string>;

constexpr size_t kGap = 2;
constexpr size_t kIndent = 2;
constexpr size_t kNarrowestWrappedColumn = 24;

struct Character {
  size_t bytes = 1;
  size_t width = 1;
};

// `text` is printable and not empty.
Character FirstCharacter(absl::string_view text) {
  if (absl::ascii_isascii(text[0])) return {};
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t previous = uselocale(utf8);
  wchar_t code = 0;
  std::mbstate_t state = {};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it has a state of its own.
  const size_t bytes = std::mbrtowc(&code, text.data(), text.size(), &state);
  const int width = wcwidth(code);
  uselocale(previous);
  if (bytes > text.size()) return {};  // This system lacks the locale.
  return {bytes, width < 0 ? 1 : static_cast<size_t>(width)};
}

// The longest start of `text` that fits in `columns`, and at least one character.
Character Fit(absl::string_view text, size_t columns) {
  Character all = {0, 0};
  while (all.bytes < text.size()) {
    const Character next = FirstCharacter(text.substr(all.bytes));
    if (all.bytes > 0 && all.width + next.width > columns) break;
    all = {all.bytes + next.bytes, all.width + next.width};
  }
  return all;
}

size_t Width(absl::string_view text) { return Fit(text, SIZE_MAX).width; }

// Breaks `text`, at spaces where it can, for a column that begins at `indent`.
std::string Wrap(absl::string_view text, size_t indent, const Screen& screen) {
  std::string out;
  while (true) {
    size_t bytes = Fit(text, std::max(screen.columns, indent) - indent).bytes;
    if (bytes == text.size()) return absl::StrCat(out, text);
    if (const size_t space = text.rfind(' ', bytes); space <= bytes && space > 0) bytes = space;
    absl::StrAppend(&out, text.substr(0, bytes), "\n", std::string(indent, ' '));
    text = absl::StripLeadingAsciiWhitespace(text.substr(bytes));
  }
}

Style StyleOf(const std::string& heading, const std::string& cell) {
  if (heading == "FAILED") return cell == "0" ? Style::kPlain : Style::kRed;
  if (heading != "STATE") return Style::kPlain;
  if (cell == "succeeded" || cell == "active" || cell == "running") return Style::kGreen;
  return cell == "failed" || cell == "disconnected" ? Style::kRed : Style::kYellow;
}

struct Column {
  size_t width = 0;
  bool numbers = true;
};

std::string Grid(const std::vector<Row>& rows, const std::vector<Column>& columns,
                 const Screen& screen) {
  std::string out;
  for (const Row& row : rows) {
    size_t start = 0;
    size_t padding = 0;
    for (size_t i = 0; i < columns.size(); start += columns[i++].width + kGap) {
      const size_t spare = columns[i].width - Width(row[i]);
      const bool to_the_right = columns[i].numbers && i > 0;
      if (to_the_right) padding += spare;
      if (!row[i].empty()) {
        const Style style = &row == rows.data() ? Style::kBold : StyleOf(rows[0][i], row[i]);
        out.append(std::exchange(padding, 0), ' ');
        out += Paint(Wrap(row[i], start, screen), style, screen);
      }
      padding += kGap + (to_the_right ? 0 : spare);
    }
    out += '\n';
  }
  return out;
}

// Each row's first cell, and below it the others, each after its heading.
std::string Paragraphs(const std::vector<Row>& rows, bool numbered, const Screen& screen) {
  const auto label = [&rows](size_t i) { return absl::AsciiStrToLower(rows[0][i]) + ": "; };
  std::string out;
  for (size_t r = 1; r < rows.size(); ++r) {
    const Row& row = rows[r];
    out += Paint(numbered ? label(0) + row[0] : row[0], Style::kBold, screen);
    size_t used = screen.columns;
    for (size_t i = 1; i < row.size(); ++i) {
      if (row[i].empty() || row[i] == "-") continue;
      const std::string field = label(i) + row[i];
      const bool fits = used + kGap + Width(field) <= screen.columns;
      out.append(fits ? "" : "\n").append(fits ? kGap : kIndent, ' ');
      out +=
          Paint(fits ? field : Wrap(field, kIndent, screen), StyleOf(rows[0][i], row[i]), screen);
      used = (fits ? used + kGap : kIndent) + Width(field);
    }
    out += '\n';
  }
  return out;
}

}  // namespace

std::string FormatTable(const std::vector<Row>& rows, const Screen& screen) {
  if (rows.empty() || rows[0].empty()) return "";
  std::vector<Row> cells = rows;
  std::vector<Column> columns(rows[0].size());
  for (Row& row : cells) {
    row.resize(columns.size());
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      columns[i].width = std::max(columns[i].width, Width(row[i]));
      if (&row == cells.data()) continue;
      columns[i].numbers = columns[i].numbers && std::ranges::all_of(row[i], absl::ascii_isdigit);
    }
  }
  size_t needed = columns.back().numbers ? columns.back().width
                                         : std::min(columns.back().width, kNarrowestWrappedColumn);
  for (size_t i = 0; i + 1 < columns.size(); ++i) needed += columns[i].width + kGap;
  if (needed <= screen.columns) return Grid(cells, columns, screen);
  return Paragraphs(cells, columns[0].numbers, screen);
}

}  // namespace towline::cli
