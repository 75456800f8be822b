#include <fcntl.h>
#include <grpc/grpc.h>

#include <filesystem>
#include <string>

#include <bitset>
#include <random>
#include "absl/strings/escaping.h"
#include "common/boxed.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/net/backoff.h"
#include "common/net/channel.h"
#include "common/net/route.h"
#include "common/range_set.h"
#include "common/sha256.h"
#include "common/text.h"
#include "common/time.h"
#include "tests/support/status_matchers.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;

std::string WriteTemporaryFile(const std::string& name, absl::string_view content) {
  std::string path = ::testing::TempDir() + name;
  const absl::StatusOr<FileDescriptor> file = OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC);
  EXPECT_OK(WriteAll(file.value().get(), content));
  return path;
}

TEST(Text, RecognisesUtf8) {
  EXPECT_TRUE(IsUtf8("aé€😀"));
  for (const char* bad : {"\xFF", "\xC3", "\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80",
                          "\xF4\x90\x80\x80", "\xE2\x28\xA1"}) {
    EXPECT_FALSE(IsUtf8(bad)) << absl::CHexEscape(bad);
  }
}

TEST(Text, ReplacesBadBytesAndCutsBetweenCharacters) {
  EXPECT_EQ(ToUtf8("a\xFFz", 10), "a?z");
  EXPECT_EQ(ToUtf8("€€€", 9), "€€€");
  EXPECT_EQ(ToUtf8("€€€", 8), "€...");
  EXPECT_EQ(ToUtf8("€€€", 2), "..");
}

TEST(Time, DurationsRoundTripAndInfinityStaysValid) {
  google::protobuf::Duration proto;
  ToProto(absl::Milliseconds(-1500), &proto);
  EXPECT_EQ(FromProto(proto), absl::Milliseconds(-1500));
  ToProto(absl::InfiniteDuration(), &proto);
  EXPECT_EQ(FromProto(proto), kLongestDuration);
}

TEST(RangeSet, AgreesWithABitForEachNumber) {
  constexpr uint64_t kNumbers = 64;
  std::mt19937 random(1);
  RangeSet set;
  std::bitset<kNumbers> bits;
  for (int step = 0; step < 2000; ++step) {
    const uint64_t begin = random() % (kNumbers - 8);
    const Range range = {begin, begin + 1 + random() % 8};
    const std::bitset<kNumbers> mask(((uint64_t{1} << range.size()) - 1) << begin);
    if ((bits & mask).none()) {
      set.Add(range);
      bits |= mask;
    } else {
      set.Remove(range);
      bits &= ~mask;
    }
    for (uint64_t n = 0; n < kNumbers; ++n) ASSERT_EQ(set.Contains(n), bits[n]) << step;
    ASSERT_EQ(set.runs().size(), (bits & ~(bits << 1)).count()) << step;
  }
}

TEST(Sha256, MatchesTheStandardsExampleInPieces) {
  Sha256 hash;
  hash.Add("a");
  hash.Add("bc");
  EXPECT_EQ(absl::BytesToHexString(hash.Finish()),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(File, CreatesNestedFoldersButNotThroughAFile) {
  const std::string folder = ::testing::TempDir() + "a/b/c/";
  ASSERT_OK(CreateFolder(folder));
  EXPECT_TRUE(std::filesystem::is_directory(folder));
  EXPECT_OK(CreateFolder(folder));
  EXPECT_THAT(CreateFolder(WriteTemporaryFile("plain", "") + "/d"),
              FailsWith(kFailedPrecondition, "Not a directory"));
}

TEST(Endpoint, RefusesMalformedAddressesAndNamespaces) {
  EXPECT_OK(ResolveEndpoint({.address = "a:1, [::1]:2,unix:/s"}));
  for (const char* bad : {"host", "host:", ":80", "host:99999", "http://host:80", "a:1,"}) {
    EXPECT_THAT(ResolveEndpoint({.address = bad}), FailsWith(kInvalidArgument, "HOST:PORT")) << bad;
  }
  EXPECT_THAT(ResolveEndpoint({.name_space = "a b"}), FailsWith(kInvalidArgument, "namespace"));
}

TEST(Endpoint, ReadsATokenFileAsEditorsSaveIt) {
  EXPECT_EQ(ReadTokenFile(WriteTemporaryFile("token", "\xEF\xBB\xBFsecret\r\n")).value(), "secret");
  EXPECT_THAT(ReadTokenFile(WriteTemporaryFile("token", "two\nlines")),
              FailsWith(kInvalidArgument, "one token"));
  EXPECT_THAT(FindToken({.token_file = "/no/such"}), FailsWith(kNotFound, "/no/such"));
}

TEST(Endpoint, ReadsSettingsInUtf16) {
  using std::string_literals::operator""s;
  const auto read = [](const std::string& bytes) {
    return ReadSettingsFile(WriteTemporaryFile("wide", bytes), "join file");
  };
  EXPECT_EQ(read("\xFF\xFE#\0\xE9\0\r\0\n\0"s).value(), "#é\n");
  EXPECT_EQ(read("\xFE\xFF\0#\x4E\x0A"s).value(), "#上\n");  // One of its bytes is a line feed.
  EXPECT_THAT(read("\xFF\xFE#\0#"s), FailsWith(kInvalidArgument, "not valid UTF-16"));
  EXPECT_EQ(read("\xFF\xFE#\0\x3D\xD8\x80\xDE"s).value(), "#🚀\n");
}

TEST(Boxed, ItsMessageIsOnAnArena) {
  EXPECT_NE(Boxed<google::protobuf::Duration>()->GetArena(), nullptr);
}

TEST(Route, ADefaultTokenLeavesTheMachineOnlyUnderTls) {
  const Route plain = {.token = "t", .has_default_token = true};
  for (const char* here :
       {"127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "localhost:1", "0.0.0.0:1", "[::]:1", "unix:/s"}) {
    EXPECT_FALSE(plain.WithholdsToken(here)) << here;
  }
  const Route secure = {.token = "t", .has_default_token = true, .roots_pem = "roots"};
  const Route named = {.token = "t"};
  for (const char* away :
       {"192.0.2.1:1", "[2001:db8::1]:1", "head:1", "127.0.0.1.example:1", "localhost.example:1"}) {
    EXPECT_TRUE(plain.WithholdsToken(away)) << away;
    EXPECT_FALSE(secure.WithholdsToken(away)) << away;
    EXPECT_FALSE(named.WithholdsToken(away)) << away;
  }
}

TEST(Backoff, GrowsUntilAStreamMakesProgress) {
  using enum Backoff::Ending;
  Backoff backoff;
  for (const int ms : {20, 40, 80, 160, 320, 640, 1000, 1000}) {
    EXPECT_EQ(backoff.After(kFruitless), absl::Milliseconds(ms));
    EXPECT_EQ(backoff.stalled(), ms >= 80);
    backoff.After(kUnanswered);  // As from a standby that is down.
  }
  EXPECT_EQ(backoff.After(kProgressed), absl::Milliseconds(10));
  EXPECT_FALSE(backoff.stalled());
}

TEST(Backoff, ALongOutageDoesNotSlowTheReturnFromTheNext) {
  using enum Backoff::Ending;
  Backoff backoff;
  for (int tries = 0; tries < 20; ++tries) backoff.After(kUnanswered);
  EXPECT_EQ(backoff.After(kUnanswered), absl::Seconds(1));
  EXPECT_EQ(backoff.After(kFruitless), absl::Milliseconds(20));
  EXPECT_EQ(backoff.After(kUnanswered), absl::Milliseconds(20));
}

TEST(Channel, NamesTheAddressAtWhichNobodyListens) {
  const std::string address = "unix:/no/such.sock";
  ASSERT_OK_AND_ASSIGN(const auto channel, Channel::Create({.address = address, .token = "t"}));
  google::protobuf::Duration message;
  EXPECT_THAT(channel->Call("/a/b", message, message, absl::InfiniteFuture()),
              FailsWith(kUnavailable, "no coordinator at " + address));
}

TEST(Channel, LeavesGrpcRunning) {
  ASSERT_OK_AND_ASSIGN(auto channel, Channel::Create({.address = "unix:/no/such.sock"}));
  google::protobuf::Duration message;
  channel->Call("/a/b", message, message, absl::InfiniteFuture()).IgnoreError();
  channel.reset();
  EXPECT_TRUE(grpc_is_initialized());
}

}  // namespace
}  // namespace towline::testing
