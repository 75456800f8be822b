#ifndef TOWLINE_TESTS_SUPPORT_PARSE_H_
#define TOWLINE_TESTS_SUPPORT_PARSE_H_

#include <gtest/gtest.h>

#include <string>

#include "google/protobuf/text_format.h"

namespace towline::testing {

// Returns the message that `text` spells in protobuf's text format.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_SUPPORT_PARSE_H_
