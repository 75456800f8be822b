#ifndef TOWLINE_SERVER_RPC_RPC_H_
#define TOWLINE_SERVER_RPC_RPC_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/boxed.h"
#include "common/net/stream.h"
#include "google/protobuf/message_lite.h"
#include "server/access/access.h"
#include "server/rpc/lending.h"

namespace towline {

// The server's end of one call. On the wire every kind of RPC is a stream of messages each way, so
// one class serves them all; subclasses give the messages their meaning. Used only on the loop.
//
// A call deletes itself when it is over and gRPC has let go of it.
class Rpc {
 public:
  using ReaderWriter = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Rpc();
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;
  virtual ~Rpc() = default;

  // For gRPC to fill in when a client calls.
  grpc::ServerContext& context() { return context_; }
  ReaderWriter& reader_writer() { return reader_writer_; }

  // That of the caller's token. Set it before Begin.
  Role role() const { return role_; }
  void set_role(Role role) { role_ = role; }

  // Starts the life of a call that a client has made. It is served in `name_space`, or refused.
  // `on_deleted` is called at its end.
  void Begin(absl::StatusOr<std::string> name_space, std::function<void()> on_deleted);

  // Ends the call, after the write in flight if there is one. Only the first status counts.
  void Finish(const absl::Status& status);

  // Finish from outside, with the effects of a client that is gone. It never deletes the call.
  void Abort(const absl::Status& status);

 protected:
  // None of these is called after Finish or OnBroken.
  virtual void OnBegin(std::string name_space) = 0;
  virtual void OnMessage(grpc::ByteBuffer& bytes) = 0;
  virtual void OnHalfClosed();
  virtual void OnWritten() {}

  // The client is gone, or its deadline has passed.
  virtual void OnBroken() {}

  // Each needs the last of its kind to have ended, and does nothing once the call is over.
  void Read();
  void Write(const google::protobuf::MessageLite& message);

  // As Write, but large packets are not copied.
  template <typename Message>
  void Write(Boxed<Message> message) {
    const auto box = std::make_shared<const Boxed<Message>>(std::move(message));
    if (!over()) stream_.Write(EncodeLending({box, &**box}));
  }

  // Decodes a message, or else finishes the call and returns false.
  bool Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message);

  // Keeps the call from being deleted while other work refers to it. LetGo may delete it.
  void Hold() { ++holds_; }
  void LetGo();

  bool over() const { return status_.has_value() || broken_; }
  bool writing() const { return stream_.writing(); }

 private:
  void SendFinish();

  // May delete the call, so it comes last in whatever the loop calls.
  void Advance();

  grpc::ServerContext context_;
  ReaderWriter reader_writer_{&context_};
  Stream<ReaderWriter> stream_;
  Completion on_done_;
  Completion on_finished_;
  std::function<void()> on_deleted_;

  Role role_ = Role::kReadOnly;
  std::optional<grpc::Status> status_;
  bool finish_sent_ = false;
  bool broken_ = false;
  int holds_ = 2;  // One until Begin has run, and one until gRPC says that the call is done.
};

}  // namespace towline

#endif  // TOWLINE_SERVER_RPC_RPC_H_
