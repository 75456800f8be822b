// JSON Lines. The library checks the syntax and decodes strings. All other values are cut from the
// line, so that they stay as they were typed.

#include <cstddef>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cli/input/items.h"
#include "cli/input/record_formats.h"
#include "common/text.h"

namespace towline::cli {
namespace {

using InputJson = nlohmann::json;

// Walks over a text, and lets others see how far the parser has come.
struct Cursor {
  // NOLINTBEGIN(readability-identifier-naming): std::iterator_traits needs these.
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;
  // NOLINTEND(readability-identifier-naming)

  reference operator*() const { return **position; }
  Cursor& operator++() {
    ++*position;
    return *this;
  }
  bool operator==(const Cursor& other) const { return *position == *other.position; }

  const char** position;
};

// Collects the members of an object or array, or else the one value.
class FieldCollector final : public nlohmann::json_sax<InputJson> {
 public:
  explicit FieldCollector(absl::string_view line)
      : position_(line.data()), end_(line.data() + line.size()), taken_(position_) {}

  // Returns the problem, or "".
  std::string Collect(std::vector<CommandItem::Field>& fields) {
    fields_ = &fields;
    const char* end = end_;
    InputJson::sax_parse(Cursor{&position_}, Cursor{&end}, this);
    return problem_;
  }

  bool null() override { return Literal(); }
  bool boolean(bool /*value*/) override { return Literal(); }
  bool number_integer(number_integer_t /*value*/) override { return Literal(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return Literal(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return Literal();
  }
  bool binary(binary_t& /*value*/) override { return false; }
  bool string(string_t& value) override { return depth_ > 1 || Add(std::move(value), position_); }

  bool key(string_t& name) override {
    if (depth_ > 1) return true;
    name_ = std::move(name);
    taken_ = position_;
    return true;
  }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool parse_error(size_t column, const std::string& /*token*/,
                   const InputJson::exception& error) override {
    // The library's message begins with its own code and position, and ends with the input.
    absl::string_view why = error.what();
    why = why.substr(0, why.find("; last read"));
    const size_t dash = why.find(" - ");
    why.remove_prefix(dash != absl::string_view::npos ? dash + 3 : why.find("] ") + 2);
    problem_ = absl::StrCat("is not one JSON value: at column ", column, ", ", ToUtf8(why, 200));
    return false;
  }

 private:
  // Where the value begins that follows what has been taken.
  const char* ValueStart() const {
    const absl::string_view rest(taken_, end_ - taken_);
    return taken_ + std::min(rest.find_first_not_of(" \t,:"), rest.size());
  }

  bool Literal() {
    if (depth_ > 1) return true;
    // The parser has read past a number, to see where it ends.
    const absl::string_view rest(ValueStart(), end_ - ValueStart());
    const absl::string_view text = rest.substr(0, rest.find_first_of(" \t,]}"));
    return Add(std::string(text), text.data() + text.size());
  }

  bool Open() {
    if (depth_++ == 0) taken_ = position_;
    return true;
  }

  bool Close() { return --depth_ != 1 || Add(std::string(ValueStart(), position_), position_); }

  bool Add(std::string value, const char* end) {
    taken_ = end;
    fields_->push_back({std::exchange(name_, ""), std::move(value)});
    if (fields_->size() > kMaxFields) problem_ = absl::StrCat("has over ", kMaxFields, " fields");
    return problem_.empty();
  }

  const char* position_;
  const char* const end_;
  const char* taken_;
  size_t depth_ = 0;
  std::string name_;
  std::vector<CommandItem::Field>* fields_ = nullptr;
  std::string problem_;
};

}  // namespace

absl::StatusOr<CommandItem> ParseJsonLine(std::string line, uint64_t number) {
  const absl::string_view text = absl::StripAsciiWhitespace(line);
  if (absl::StartsWith(text, "[")) {
    const absl::string_view inside = absl::StripLeadingAsciiWhitespace(text.substr(1));
    if (inside.empty() || inside[0] == '{') {
      return BadLine(number,
                     "begins one JSON array; put each object on a line, as `jq -c '.[]'` does");
    }
  }
  if (text == "{")
    return BadLine(number, "begins an object of many lines; join them with `jq -c .`");
  CommandItem item = {.line = number};
  const std::string problem = FieldCollector(line).Collect(item.fields);
  if (!problem.empty()) return BadLine(number, problem);
  // With no field at all it would pass for a plain line, in which {name} is no mistake.
  if (item.fields.empty()) item.fields.push_back({"", std::string(text)});
  item.text = std::move(line);
  return item;
}

}  // namespace towline::cli
