#include "common/link.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/random/random.h"
#include "common/status.h"
#include "common/stream.h"

namespace towline {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Seconds(1);

}  // namespace

struct Link::Connection {
  ~Connection() {
    queue.Shutdown();
    while (CompleteNext(queue)) {
    }
  }

  // Runs the queue until `start`'s operation ends, and returns whether it succeeded.
  bool Await(absl::FunctionRef<void(Completion*)> start) {
    std::optional<bool> result;
    Completion done = [&result](bool ok) { result = ok; };
    start(&done);
    while (!result.has_value()) CompleteNext(queue);
    return *result;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  std::optional<Stream<grpc::GenericClientAsyncReaderWriter>> stream;
};

Link::Link(std::shared_ptr<Channel> channel, std::string method, Peer& peer)
    : channel_(std::move(channel)), method_(std::move(method)), peer_(peer) {}

void Link::Start() { thread_ = std::thread(&Link::Run, this); }

void Link::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    if (connection_ != nullptr) connection_->context.TryCancel();
  }
  if (thread_.joinable()) thread_.join();
}

void Link::Flush() {
  absl::ReleasableMutexLock lock(&mutex_);
  ask_again_ = true;
  while (may_write_ && writer_ == Writer::kNobody && std::exchange(ask_again_, false)) {
    writer_ = Writer::kAskingPeer;
    mutex_.Unlock();
    const google::protobuf::MessageLite* message = peer_.NextMessage();
    mutex_.Lock();
    writer_ = message == nullptr ? Writer::kNobody : Writer::kGrpc;
    if (message != nullptr) {
      // The connection stays until this write completes.
      Connection& connection = *connection_;
      lock.Release();
      connection.stream->Write(*message);
      return;
    }
  }
}

void Link::OnWritten(bool ok) {
  {
    const absl::MutexLock lock(&mutex_);
    writer_ = Writer::kNobody;
    if (!ok) may_write_ = false;
  }
  Flush();
}

void Link::Run() {
  absl::BitGen random;
  absl::Duration pause = kShortestPause;
  while (true) {
    bool heard = false;
    const absl::Status status = RunConnection(heard);
    if (const absl::MutexLock lock(&mutex_); stopping_) return;
    if (!peer_.OnDisconnect(status)) return;

    pause = heard ? kShortestPause : std::min(2 * pause, kLongestPause);
    // The jitter keeps a thousand workers from returning in the same instant.
    const absl::Duration jittered = pause * absl::Uniform(random, 0.5, 1.0);
    const absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), jittered)) return;
  }
}

absl::Status Link::RunConnection(bool& heard) {
  Connection connection;
  TOWLINE_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel,
                           channel_->Prepare(connection.context));
  connection.call =
      grpc::GenericStub(channel).PrepareCall(&connection.context, method_, &connection.queue);
  {
    const absl::MutexLock lock(&mutex_);
    if (stopping_) connection.context.TryCancel();
    connection_ = &connection;
  }

  absl::Status rejection;
  const auto on_read = [&](grpc::ByteBuffer* bytes) {
    if (bytes == nullptr) return;
    heard = true;
    rejection = peer_.OnMessage(
        [bytes](google::protobuf::MessageLite& message) { return Decode(*bytes, message); });
    if (!rejection.ok()) return connection.context.TryCancel();
    connection.stream->Read();
    Flush();
  };
  connection.stream.emplace(*connection.call, on_read, [this](bool ok) { OnWritten(ok); });

  if (connection.Await([&](Completion* done) { connection.call->StartCall(done); })) {
    peer_.OnConnect();
    mutex_.Lock();
    may_write_ = true;
    mutex_.Unlock();
    connection.stream->Read();
    Flush();
    while (connection.stream->reading()) CompleteNext(connection.queue);
  }

  // gRPC allows no Finish during a write, and another thread may be about to start one.
  const auto decided = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return writer_ != Writer::kAskingPeer;
  };
  mutex_.Lock();
  may_write_ = false;
  mutex_.Await(absl::Condition(&decided));
  const bool writing = writer_ == Writer::kGrpc;
  connection_ = nullptr;
  mutex_.Unlock();
  if (writing) CompleteNext(connection.queue);

  grpc::Status status;
  connection.Await([&](Completion* done) { connection.call->Finish(&status, done); });
  return rejection.ok() ? channel_->Report(channel, FromGrpc(status)) : rejection;
}

}  // namespace towline
