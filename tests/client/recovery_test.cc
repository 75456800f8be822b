// A coordinator that is absent, refuses, restarts or keeps dropping its connections.

#include <sys/socket.h>
#include <sys/un.h>

#include <thread>

#include "common/file.h"
#include "common/limits.h"
#include "tests/client/cluster.h"

namespace towline::testing {
namespace {

using RecoveryTest = ClusterTest;

FileDescriptor Listen(const std::string& path) {
  FileDescriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  EXPECT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
  EXPECT_EQ(listen(listener.get(), 1), 0);
  return listener;
}

TEST_F(RecoveryTest, ConnectSaysWhatIsWrong) {
  const std::string& address = cluster_.endpoint().address;
  const std::string absent = "unix:" + cluster_.folder() + "/absent";
  EXPECT_THAT(Client::Connect({.address = absent, .token = "secret"}),
              FailsWith(Code::kUnavailable, "no coordinator at " + absent));
  EXPECT_THAT(Client::Connect({.address = address, .token = "wrong"}),
              FailsWith(Code::kUnauthenticated, "token"));
  EXPECT_OK(Client::Connect({.address = absent + "," + address, .token = "secret"}));

  const FileDescriptor mute = Listen(cluster_.folder() + "/absent");
  EXPECT_THAT(Client::Connect({.address = absent, .token = "secret"},
                              {.connect_timeout = absl::Milliseconds(50)}),
              FailsWith(Code::kUnavailable, "no answer"));
}

TEST_F(RecoveryTest, AMapRidesThroughRestartsWithNoGapAndNoRepeat) {
  constexpr int64_t kCount = 30'000;
  for (const GroupRef& group : {GroupRef::Anonymous(), GroupRef("g")}) {
    auto stream = client_.StartMap<int64_t>("square", {}, {.group = group, .max_pending = 4000});
    std::jthread producer([&stream] {
      for (const int64_t n : Numbers(kCount)) ASSERT_OK(stream.Push(n));
      stream.Finish();
    });
    std::vector<int64_t> values;
    auto next = stream.Next();
    for (; next.ok() && next->has_value(); next = stream.Next()) {
      values.push_back(Value(**next));
      if (values.size() % 7000 == 0) cluster_.RestartServer();
    }
    EXPECT_OK(next);
    EXPECT_EQ(values, Squares(kCount));
  }
  EXPECT_EQ(client_.GetGroup("g").value().counts().total(), kCount);
}

// Such callers take turns with the link's thread at reading the stream.
TEST_F(RecoveryTest, CallersOfQuickTasksRideThroughRestarts) {
  for (const int callers : {1, 3}) {
    std::atomic<int> launched = 0;
    std::vector<std::jthread> threads;
    while (std::ssize(threads) < callers) {
      threads.emplace_back([&](const std::stop_token& stop) {
        for (int64_t n = 0; !stop.stop_requested(); ++n, ++launched) {
          ASSERT_EQ(Value(client_.Launch<int64_t>("square", n)), n * n);
        }
      });
    }
    for (int round = 1; round <= 3; ++round) {
      const int goal = launched + 200;
      ASSERT_TRUE(Eventually([&] { return launched >= goal; }));
      cluster_.RestartServer();
    }
  }
}

TEST_F(RecoveryTest, AWaitAllResumesFromItsCursor) {
  ASSERT_OK(client_.Enqueue("g", "gated", Numbers(1000)));
  auto stream = client_.Results<int64_t>("g", {.order = Order::kCompletion});
  std::vector<int64_t> values;
  while (values.size() < 999) values.push_back(Value(stream.Next().value().value()));
  cluster_.RestartServer();
  handlers_.gate.Notify();
  EXPECT_EQ(Values(stream.Collect()), std::vector<int64_t>{0});
  values.push_back(0);
  std::ranges::sort(values);
  EXPECT_EQ(values, Squares(1000));
}

TEST_F(RecoveryTest, EachSubmitAroundARestartIsAcceptedOnce) {
  std::vector<Future<int64_t>> futures;
  for (const int64_t n : Numbers(20'000)) {
    const GroupRef group = n % 2 == 0 ? GroupRef("g") : GroupRef::Anonymous();
    futures.push_back(client_.Submit<int64_t>(group, "square", n));
    if (n % 5000 == 3000) cluster_.StopServer();
    if (n % 5000 == 3500) cluster_.StartServer();
    if (n % 5000 == 2000) {
      EXPECT_OK(futures.back().Accepted());
    }
  }
  for (const int64_t n : Numbers(20'000)) ASSERT_EQ(Value(futures[n].Wait()), n * n);
  EXPECT_EQ(client_.GetGroup("g").value().counts().total(), 10'000);
}

TEST_F(RecoveryTest, ALostGroupIsNotFoundAndLaterCallsWork) {
  const SubmitOptions in_memory = {.durable = false};
  const Future<> anonymous = client_.Submit(GroupRef::Anonymous(), "nobody", 0, in_memory);
  ASSERT_OK(anonymous.Accepted());
  ASSERT_OK(client_.Submit("g", "nobody", 0, in_memory).Accepted());
  cluster_.StopServer();
  const auto during = client_.Submit<int64_t>(GroupRef::Anonymous(), "square", 2, in_memory);
  cluster_.StartServer();

  EXPECT_EQ(anonymous.Wait().status().code(), Code::kNotFound);
  EXPECT_EQ(Value(during.Wait()), 4);
  EXPECT_EQ(Value(client_.Submit<int64_t>("g", "square", 3).Wait()), 9);
  EXPECT_THAT(client_.WaitAll("g"), FailsWith(Code::kNotFound, "an earlier Submit"));
}

TEST_F(RecoveryTest, PatienceBoundsAnOutageAndLaterCallsTryAnew) {
  Client client = cluster_.Connect({.patience = absl::Milliseconds(50)});
  const Future<> waiting = client.Submit("g", "nobody", 0);
  ASSERT_OK(waiting.Accepted());
  cluster_.StopServer();
  const auto unreachable = FailsWith(Code::kUnavailable, cluster_.endpoint().address);
  EXPECT_THAT(waiting.Wait().status(), unreachable);
  EXPECT_THAT(client.Launch("square", 2).status(), unreachable);
  EXPECT_THAT(client.blobs().Put("data"), unreachable);
  cluster_.StartServer();
  EXPECT_TRUE(Eventually([&client] { return client.Launch("square", 2).ok(); }));
}

TEST_F(RecoveryTest, ACoordinatorThatKeepsFailingExhaustsThePatienceToo) {
  Client client = cluster_.Connect({.patience = absl::Milliseconds(300)});
  ASSERT_OK(client.Enqueue("g", "nobody", {"0"}));
  ResultStream<> stream = client.Results("g");
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  absl::Status status = absl::DeadlineExceededError("");
  while (absl::IsDeadlineExceeded(status) && absl::Now() < deadline) {
    cluster_.RestartServer();
    status = stream.Next(Soon()).status();
  }
  EXPECT_EQ(status.code(), Code::kUnavailable);
}

TEST_F(RecoveryTest, SubmitWaitsAtTheBoundOfWhatIsUnaccepted) {
  Client client = cluster_.Connect({.max_unaccepted_bytes = kMiB});
  cluster_.StopServer();
  const Future<> first = client.Submit("g", "echo", std::string(2 * kMiB, 'x'));
  EXPECT_THAT(client.Submit("g", "echo", "", {.deadline = Soon()}).Wait().status(),
              FailsWith(Code::kDeadlineExceeded, "earlier tasks"));
  EXPECT_THAT(client.Close(Soon()), FailsWith(Code::kDeadlineExceeded, "accepted"));
  EXPECT_EQ(first.Accepted().status().code(), Code::kCancelled);
}

TEST_F(RecoveryTest, BlobsRideThroughRestarts) {
  const std::string data(2 * kBlobPieceBytes + 1, 'x');
  int second_pieces = 0;
  const auto reader = [&](uint64_t offset, size_t max_bytes) -> absl::StatusOr<std::string> {
    // The first pass is for the digest, and the second is the upload.
    if (offset == kBlobPieceBytes && ++second_pieces == 2) cluster_.RestartServer();
    return data.substr(offset, max_bytes);
  };
  ASSERT_OK_AND_ASSIGN(const v1::BlobRef blob, client_.blobs().PutFrom(reader));

  std::string copy;
  ASSERT_OK(client_.blobs().Get(blob, [&](absl::string_view piece) {
    if (copy.empty()) cluster_.RestartServer();
    absl::StrAppend(&copy, piece);
    return absl::OkStatus();
  }));
  EXPECT_TRUE(copy == data);
}

}  // namespace
}  // namespace towline::testing
