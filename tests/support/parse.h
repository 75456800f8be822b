#ifndef TOWLINE_TESTS_SUPPORT_PARSE_H_
#define TOWLINE_TESTS_SUPPORT_PARSE_H_

#include <gtest/gtest.h>

#include <string>

#include "absl/strings/ascii.h"
#include "google/protobuf/text_format.h"

namespace towline::testing {

// Returns the message that `text` spells in protobuf's text format.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// Returns `message` in that format, on one line. Newer versions of Protobuf make ShortDebugString
// unfit to compare or parse.
inline std::string Spell(const google::protobuf::Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  EXPECT_TRUE(printer.PrintToString(message, &text));
  absl::StripTrailingAsciiWhitespace(&text);
  return text;
}

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_SUPPORT_PARSE_H_
