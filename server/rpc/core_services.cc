// CoordinatorService, QueueService, TeamService and WorkerService. The core knows only sessions and
// worker streams, so every other RPC is played to it as a short session.

#include <glog/logging.h>

#include <string>
#include <utility>

#include "common/boxed.h"
#include "common/text.h"
#include "server/rpc/roles.h"
#include "server/rpc/services.h"

namespace towline {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::MethodDescriptor;

constexpr char kStandInsKey[] = "towline-stand-ins";

absl::Status StatusOf(const v1::Refusal& refusal) {
  return {static_cast<absl::StatusCode>(refusal.code()), refusal.message()};
}

// A call that is a peer of the core from Attach until it ends.
class PeerRpc : public Rpc, public Engine::Peer {
 public:
  explicit PeerRpc(Engine& engine) : engine_(engine) {}

  void Close(const absl::Status& status) override { Finish(status); }
  void ResumeReading() override { Read(); }

 protected:
  // Returns whether the call can go on.
  bool Attach() {
    if (engine_.availability().ok()) id_ = engine_.Attach(*this);
    if (id_ == 0) Finish(engine_.availability());
    return id_ != 0;
  }

  // Follows the opening of the peer in the core.
  void NoteMetadata() {
    const auto& metadata = context().client_metadata();
    const auto entry = metadata.find(kStandInsKey);
    if (entry != metadata.end() && entry->second == "1") core().AllowStandIns(id_);
  }

  void End(const absl::Status& status) {
    engine_.Detach(id_);
    Finish(status);
  }

  // Decodes a message of a stream, or else ends the call and returns false.
  bool ParseOrEnd(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
    if (!Parse(bytes, message)) engine_.Detach(id_);
    return !over();
  }

  // The only way of a call to the core.
  void Perform(const v1::Call& call) {
    const absl::Status allowed = AuthorizeCall(role(), id_, call, core());
    allowed.ok() ? core().OnCall(id_, call) : core().Refuse(id_, call.id(), allowed);
  }

  void ReadWhenWanted() {
    if (!engine_.PauseUntilWanted(id_)) Read();
  }

  void OnWritten() override { core().OnWritable(id_); }
  void OnBroken() override { engine_.Detach(id_); }

  core::Core& core() { return engine_.core(); }
  core::PeerId id() const { return id_; }

 private:
  Engine& engine_;
  core::PeerId id_ = 0;
};

class WorkerRpc final : public PeerRpc {
 public:
  using PeerRpc::PeerRpc;

  void Deliver(Boxed<v1::WorkResponse> message) override { Write(std::move(message)); }

 private:
  void OnBegin(std::string name_space) override {
    if (!Attach()) return;
    core().OpenWorker(id(), std::move(name_space));
    NoteMetadata();
    Read();
  }

  void OnMessage(grpc::ByteBuffer& bytes) override {
    const Boxed<v1::WorkRequest> request;
    if (!ParseOrEnd(bytes, *request)) return;
    core().OnWorkRequest(id(), *request);
    ReadWhenWanted();
  }

  void OnHalfClosed() override { End(absl::OkStatus()); }
};

class SessionRpc final : public PeerRpc {
 public:
  using PeerRpc::PeerRpc;

  void Deliver(Boxed<v1::SessionResponse> message) override { Write(std::move(message)); }

 private:
  void OnBegin(std::string name_space) override {
    if (!Attach()) return;
    core().OpenSession(id(), std::move(name_space), /*acknowledges=*/true);
    NoteMetadata();
    Read();
  }

  void OnMessage(grpc::ByteBuffer& bytes) override {
    const Boxed<v1::SessionRequest> request;
    if (!ParseOrEnd(bytes, *request)) return;
    for (const v1::Call& call : request->calls()) Perform(call);
    ReadWhenWanted();
  }

  void OnHalfClosed() override { core().OnSessionHalfClosed(id()); }
};

// An RPC with one request. It makes one call at a time, so a message of the core has one reply.
class PlainRpc : public PeerRpc {
 public:
  using PeerRpc::PeerRpc;

  void Deliver(Boxed<v1::SessionResponse> message) final {
    CHECK_EQ(message->replies_size(), 1);
    const v1::Reply& reply = message->replies(0);
    if (reply.has_refusal()) return End(StatusOf(reply.refusal()));
    OnReply(reply);
    if (!over() && !writing()) OnWritten();
  }

 protected:
  virtual void OnRequest(grpc::ByteBuffer& bytes) = 0;

  // Writes at most one message.
  virtual void OnReply(const v1::Reply& reply) = 0;

 private:
  void OnBegin(std::string name_space) final {
    name_space_ = std::move(name_space);
    Read();
  }

  void OnMessage(grpc::ByteBuffer& bytes) final {
    if (!Attach()) return;
    core().OpenSession(id(), std::move(name_space_), /*acknowledges=*/false);
    OnRequest(bytes);
  }

  std::string name_space_;
};

// An RPC whose request is a field of v1::Call, and whose responses are a field of v1::Reply.
class DirectRpc final : public PlainRpc {
 public:
  DirectRpc(Engine& engine, const MethodDescriptor& method)
      : PlainRpc(engine),
        request_field_(FieldOfType(*v1::Call::descriptor(), method.input_type())),
        response_field_(FieldOfType(*v1::Reply::descriptor(), method.output_type())) {}

 private:
  static const FieldDescriptor* FieldOfType(const google::protobuf::Descriptor& message,
                                            const google::protobuf::Descriptor* type) {
    for (int i = 0; i < message.field_count(); ++i) {
      if (message.field(i)->message_type() == type) return message.field(i);
    }
    LOG(FATAL) << message.name() << " has no field of type " << type->name();
  }

  void OnRequest(grpc::ByteBuffer& bytes) override {
    NoteMetadata();
    const Boxed<v1::Call> call;
    if (ParseOrEnd(bytes, *v1::Call::GetReflection()->MutableMessage(&*call, request_field_))) {
      Perform(*call);
    }
  }

  void OnReply(const v1::Reply& reply) override {
    Write(v1::Reply::GetReflection()->GetMessage(reply, response_field_));
    if (reply.last()) End(absl::OkStatus());
  }

  const FieldDescriptor* request_field_;
  const FieldDescriptor* response_field_;
};

// Map and Launch: Submit to a new anonymous group, WaitAll, and Release unless the call can be
// repeated. That leaves no time to read a stand-in, so every caller gets data.
class MapRpc final : public PlainRpc {
 public:
  MapRpc(Engine& engine, bool launch) : PlainRpc(engine), launch_(launch) {}

 private:
  void OnRequest(grpc::ByteBuffer& bytes) override {
    v1::Call call;
    v1::SubmitRequest& submit = *call.mutable_submit();
    if (launch_) {
      v1::LaunchRequest request;
      if (!ParseOrEnd(bytes, request)) return;
      submit.add_inputs()->Swap(request.mutable_input());
      if (request.has_worker()) *submit.add_workers() = request.worker();
      TakeCommonFields(request, submit);
    } else {
      v1::MapRequest request;
      if (!ParseOrEnd(bytes, request)) return;
      submit.mutable_inputs()->Swap(request.mutable_inputs());
      submit.mutable_workers()->Swap(request.mutable_workers());
      TakeCommonFields(request, submit);
      wait_.mutable_wait_all()->set_order(request.order());
      if (!v1::Order_IsValid(request.order())) {
        return End(absl::InvalidArgumentError("`order` has an unknown value"));
      }
      if (request.has_cursor()) return Resume(request.cursor(), submit.group());
    }
    Perform(call);
  }

  template <typename Request>
  void TakeCommonFields(Request& request, v1::SubmitRequest& submit) {
    repeatable_ = !request.request_id().empty();
    submit.mutable_group()->set_token(repeatable_ ? request.request_id() : RandomId());
    submit.set_handler(request.handler());
    if (request.has_shared()) submit.mutable_shared()->Swap(request.mutable_shared());
    submit.mutable_options()->Swap(request.mutable_options());
    submit.mutable_group_options()->Swap(request.mutable_group_options());
    submit.set_first_index(0);
    submit.set_seal(true);
  }

  void Resume(const v1::Cursor& cursor, const v1::GroupRef& group) {
    if (!repeatable_) return End(absl::InvalidArgumentError("`cursor` needs `request_id`"));
    *wait_.mutable_wait_all()->mutable_cursor() = cursor;
    *wait_.mutable_wait_all()->mutable_group() = group;
    Perform(wait_);
  }

  void OnReply(const v1::Reply& reply) override {
    if (reply.has_submit()) {
      wait_.mutable_wait_all()->mutable_group()->set_id(reply.submit().group_id());
      return Perform(wait_);
    }
    if (!launch_) {
      Write(reply.wait_all());  // On the wire it is a MapResponse too.
    } else if (!reply.wait_all().results().empty()) {
      v1::LaunchResponse response;
      *response.mutable_result() = reply.wait_all().results(0);
      Write(response);
    }
    if (!reply.last()) return;
    if (!repeatable_) {
      v1::Call release;
      *release.mutable_release()->mutable_group() = wait_.wait_all().group();
      Perform(release);
    }
    End(absl::OkStatus());
  }

  const bool launch_;
  bool repeatable_ = false;
  v1::Call wait_;
};

}  // namespace

std::unique_ptr<Rpc> NewCoordinatorRpc(const MethodDescriptor& method, Engine& engine) {
  if (method.name() == "Session") return std::make_unique<SessionRpc>(engine);
  if (method.name() == "Map") return std::make_unique<MapRpc>(engine, /*launch=*/false);
  if (method.name() == "Launch") return std::make_unique<MapRpc>(engine, /*launch=*/true);
  return std::make_unique<DirectRpc>(engine, method);
}

std::unique_ptr<Rpc> NewWorkerRpc(Engine& engine) { return std::make_unique<WorkerRpc>(engine); }

}  // namespace towline
