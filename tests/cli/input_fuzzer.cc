#include "tests/cli/input_fuzzer.h"

#include <glog/logging.h>

#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/command/command_line.h"
#include "client/command/encoding.h"

namespace towline::testing {
namespace {

using Format = cli::RecordOptions::Format;

// Where the input is cut changes nothing, and an error says where it is.
void FuzzRecords(absl::string_view input, const cli::RecordOptions& options) {
  const Parsed whole = ParseInPieces(input, options, SIZE_MAX / 2);
  const Parsed cut = ParseInPieces(input, options, 1 + input.size() % 3);
  CHECK_EQ(whole.status, cut.status);
  CHECK(whole.status.ok() || (absl::IsInvalidArgument(whole.status) &&
                              absl::StrContains(whole.status.message(), "line ")))
      << whole.status;
  CHECK_EQ(whole.items.size(), cut.items.size());
  for (size_t i = 0; i < whole.items.size(); ++i) {
    const CommandItem& item = whole.items[i];
    CHECK(item.text == cut.items[i].text && item.fields == cut.items[i].fields);
    CHECK_EQ(item.fields.empty(), !options.has_fields());
    if (options.format != Format::kCsv || item.fields.size() == 1) continue;
    // The text of a row is JSON with the same values.
    const Parsed again = ParseInPieces(item.text, {.format = Format::kJsonLines}, SIZE_MAX / 2);
    CHECK(again.status.ok()) << again.status;
    for (size_t f = 0; f < item.fields.size(); ++f) {
      CHECK_EQ(again.items.at(0).fields.at(f).value, item.fields[f].value);
    }
  }
}

// Whatever the script is, what the shell reads does not depend on the item.
void FuzzCommand(absl::string_view text, bool shell) {
  v1::Command command;
  command.add_argv(std::string(text));
  command.set_shell(shell);
  const CommandItem first = {"1", {{"a", "2"}, {"b c", "3"}, {"a,b,c,", "4"}}};
  const CommandItem second = {"$(x)'\"`\\\n", {{"a", ";"}, {"b c", "{a}"}, {"a,b,c,", ""}}};
  const auto one = ExpandCommand(command, {first});
  const auto other = ExpandCommand(command, {second});
  CHECK_EQ(DescribeCommand(command, {second}).ok(), other.ok());
  FieldNames().Add(text);
  // Only `first` has values without an extension.
  if (!other.ok() || absl::StrContains(one.status().message(), "would overwrite")) return;
  CHECK(one.ok()) << one.status();
  CHECK_EQ(one->size(), other->size());
  for (const std::string& word : *other) CHECK(!absl::StrContains(word, '\0'));
  if (shell) CHECK_EQ(one->at(2), other->at(2));
}

// The streaming reader finds the same numbers as protobuf.
void FuzzResult(absl::string_view bytes) {
  const auto ignore = [](const auto& /*piece*/) { return absl::OkStatus(); };
  v1::CommandResult head;
  ParcelReader reader(head, {ignore, ignore, ignore});
  if (!reader.Add(bytes).ok() || !reader.Finish().ok()) return;
  v1::CommandResult whole;
  if (!whole.ParseFromString(std::string(bytes))) return;  // It is stricter about padded varints.
  CHECK_EQ(head.exit_code(), whole.exit_code());
  CHECK_EQ(head.run_id(), whole.run_id());
}

}  // namespace

Parsed ParseInPieces(absl::string_view input, const cli::RecordOptions& options,
                     size_t piece_bytes) {
  Parsed parsed;
  const auto parser = cli::RecordParser::Create(options, [&parsed](CommandItem item) {
    parsed.items.push_back(std::move(item));
    return absl::OkStatus();
  });
  for (size_t at = 0; at < input.size() && parsed.status.ok(); at += piece_bytes) {
    parsed.status = parser->Add(input.substr(at, piece_bytes));
  }
  if (parsed.status.ok()) parsed.status = parser->Finish();
  return parsed;
}

void FuzzInput(absl::string_view bytes) {
  if (bytes.empty()) return;
  const absl::string_view rest = bytes.substr(1);
  const std::vector<cli::RecordOptions> formats = {
      {.format = Format::kLines},
      {.format = Format::kJsonLines},
      {.format = Format::kCsv, .encoding = "CP932", .delimiter = '\t', .header_line = 1},
      {.format = Format::kCsv, .names = {{"a"}, {"b c"}}},
      {.format = Format::kCsv, .header_line = 0},
      {.format = Format::kCsv, .header_line = 2, .names = {{"a"}}},
  };
  const size_t choice = static_cast<uint8_t>(bytes[0]) % (formats.size() + 3);
  if (choice < formats.size()) {
    FuzzRecords(rest, formats[choice]);
  } else if (choice == formats.size()) {
    FuzzResult(rest);
  } else {
    FuzzCommand(rest, /*shell=*/choice == formats.size() + 1);
  }
}

}  // namespace towline::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  towline::testing::FuzzInput({reinterpret_cast<const char*>(data), size});
  return 0;
}
