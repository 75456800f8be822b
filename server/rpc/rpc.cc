#include "server/rpc/rpc.h"

#include <utility>

namespace towline {

Rpc::Rpc()
    : stream_(
          reader_writer_,
          [this](grpc::ByteBuffer* bytes) {
            if (!over()) bytes == nullptr ? OnHalfClosed() : OnMessage(*bytes);
            Advance();
          },
          [this](bool ok) {
            // After a failed write, `on_done_` is sure to follow.
            if (ok && !over()) OnWritten();
            Advance();
          }),
      on_done_([this](bool /*ok*/) {
        const bool was_over = over();
        broken_ = true;
        if (!was_over) OnBroken();
        LetGo();
      }),
      on_finished_([this](bool /*ok*/) { LetGo(); }) {
  context_.AsyncNotifyWhenDone(&on_done_);
}

void Rpc::Begin(absl::StatusOr<std::string> name_space, std::function<void()> on_deleted) {
  on_deleted_ = std::move(on_deleted);
  if (!name_space.ok()) {
    Finish(name_space.status());
  } else if (!broken_) {
    OnBegin(*std::move(name_space));
  }
  LetGo();
}

void Rpc::OnHalfClosed() { Finish(absl::InvalidArgumentError("the call has no request")); }

void Rpc::Read() {
  if (!over()) stream_.Read();
}

void Rpc::Write(const google::protobuf::MessageLite& message) {
  if (!over()) stream_.Write(message);
}

bool Rpc::Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  const absl::Status status = Decode(bytes, message);
  if (!status.ok()) Finish(status);
  return status.ok();
}

void Rpc::Finish(const absl::Status& status) {
  if (over()) return;
  status_ = ToGrpc(status);
  SendFinish();
}

void Rpc::Abort(const absl::Status& status) {
  if (over()) return;
  Finish(status);
  OnBroken();
}

void Rpc::SendFinish() {
  if (!status_.has_value() || broken_ || stream_.writing() || std::exchange(finish_sent_, true))
    return;
  Hold();
  reader_writer_.Finish(*status_, &on_finished_);
}

void Rpc::LetGo() {
  --holds_;
  Advance();
}

void Rpc::Advance() {
  SendFinish();
  if (holds_ > 0 || stream_.reading() || stream_.writing()) return;
  on_deleted_();
  delete this;
}

}  // namespace towline
