// What the host of Python Executors reads from their processes, and from their shared packets.

#include "worker/python/wire.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/support/status_matchers.h"

namespace towline::python {
namespace {

std::string Encode(const Frame& frame) {
  return absl::StrCat(BytesOf(FrameHeader{frame.kind, frame.number, frame.payload.size()}),
                      frame.payload);
}

TEST(WireTest, FramesAreTheSameWhereverTheStreamIsCut) {
  std::string stream;
  for (const size_t size : {0, 1, 300, 0, 0, 24, 17}) {
    stream += Encode({FrameKind::kReturned, size, std::string(size, 'x')});
  }
  for (size_t step = 1; step <= stream.size(); ++step) {
    FrameReader reader;
    std::string again;
    for (size_t at = 0; at < stream.size(); at += step) {
      absl::string_view piece = absl::string_view(stream).substr(at, step);
      while (const std::optional<Frame> frame = reader.Take(piece)) again += Encode(*frame);
    }
    EXPECT_EQ(again, stream) << step;
    EXPECT_FALSE(reader.within_frame());
  }
}

TEST(WireTest, AContextIsCheckedBeforeItIsRead) {
  v1::Packet shared;
  shared.set_data(absl::StrCat(BytesOf(std::array{0.5, 60.0}),
                               BytesOf(std::array<uint64_t, 3>{3, 7, 8}),
                               BytesOf(std::array<uint32_t, 2>{5, 2}), "rest"));
  EXPECT_FALSE(Context::Parse(shared, "cpython-3.13").ok());

  shared.set_type("application/x-towline-context-4;python=cpython-3.13");
  const absl::StatusOr<Context> context = Context::Parse(shared, "cpython-3.13");
  ASSERT_OK(context.status());
  EXPECT_EQ(context->timeout, absl::Milliseconds(500));
  EXPECT_EQ(context->max_calls, 3);
  EXPECT_EQ(context->output_group, 8);
  EXPECT_EQ(context->role, Role::kMethod);
  EXPECT_EQ(context->patience, absl::Minutes(1));

  shared.set_data("short");
  EXPECT_FALSE(Context::Parse(shared, "cpython-3.13").ok());
}

}  // namespace
}  // namespace towline::python
