// Assertions on absl::Status and absl::StatusOr.

#ifndef TOWLINE_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define TOWLINE_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "common/status.h"

namespace towline::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& value) {
  return value.status();
}

// EXPECT_THAT(Open(path), FailsWith(absl::StatusCode::kNotFound, "part of the message"));
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return status.code() == code && absl::StrContains(status.message(), text);
}

}  // namespace towline::testing

#define EXPECT_OK(expression) EXPECT_EQ(::towline::testing::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::towline::testing::StatusOf(expression), absl::OkStatus())

// ASSERT_OK_AND_ASSIGN(Client client, Client::Connect(address));
#define ASSERT_OK_AND_ASSIGN(target, expression)          \
  auto TOWLINE_JOIN(status_or_, __LINE__) = (expression); \
  ASSERT_OK(TOWLINE_JOIN(status_or_, __LINE__));          \
  target = *std::move(TOWLINE_JOIN(status_or_, __LINE__))  // NOLINT(bugprone-macro-parentheses)

#endif  // TOWLINE_TESTS_SUPPORT_STATUS_MATCHERS_H_
