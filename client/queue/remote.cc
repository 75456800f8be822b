#include "client/queue/remote.h"

#include <memory>
#include <string>
#include <utility>

#include <tuple>
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/internal/backend.h"
#include "client/internal/pages.h"
#include "client/internal/requests.h"
#include "client/queue/remote_ends.h"
#include "client/queue/store.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace towline {
namespace queue_internal {
namespace {

using client_internal::Backend;

absl::Status CheckQueueName(absl::string_view name) {
  if (IsAsciiName(name, kMaxNameBytes, kNamePunctuation)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "`", absl::CHexEscape(name.substr(0, kMaxNameBytes)), "` is no name for a queue; use 1 to ",
      kMaxNameBytes, " ASCII letters, digits and characters of `", kNamePunctuation, "`"));
}

class RemoteStore final : public Store {
 public:
  RemoteStore(std::shared_ptr<Backend> backend, absl::string_view name)
      : Store(std::string(name)), backend_(std::move(backend)) {}

  absl::Status Open(const v1::QueueOptions& options, bool reopen, absl::Time deadline) {
    v1::Call call;
    call.mutable_open_queue()->set_queue(name());
    *call.mutable_open_queue()->mutable_options() = options;
    call.mutable_open_queue()->set_reopen(reopen);
    return backend_->session.Invoke(call, deadline).status();
  }

  const void* home() const override { return backend_.get(); }

  std::shared_ptr<Reader> NewReader(const ConsumerOptions& options,
                                    std::shared_ptr<Waker> waker) override {
    return std::make_shared<RemoteReader>(backend_, name(), options, std::move(waker));
  }

  std::unique_ptr<Writer> NewWriter(WriterOptions options) override {
    return NewRemoteWriter(backend_, std::move(options));
  }

  void OnBlock(bool blocked) override {
    if (backend_->options.on_block) backend_->options.on_block(blocked);
  }

  absl::Status Close(const CloseOptions& options, absl::Time deadline) override {
    if (!options.writer.empty()) {
      TOWLINE_RETURN_IF_ERROR(client_internal::CheckName("the writer's name", options.writer));
    }
    v1::Call call;
    v1::CloseQueueRequest& request = *call.mutable_close_queue();
    request.set_queue(name());
    request.set_writer(options.writer);
    request.set_discard(options.discard);
    if (options.failure.has_value()) {
      v1::Failure& failure = *request.mutable_failure() = *options.failure;
      failure.set_message(ToUtf8(failure.message(), kMaxFailureMessageBytes));
      failure.set_stack_trace(ToUtf8(failure.stack_trace(), kMaxStackTraceBytes));
      failure.set_worker(ToUtf8(failure.worker(), kMaxNameBytes));
    }
    return backend_->session.Invoke(call, deadline).status();
  }

  absl::Status Reopen(absl::Time deadline) override {
    // OpenQueue alone would bring a deleted queue back.
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, Info(deadline));
    return Open(info.options(), true, deadline);
  }

  absl::Status Delete(absl::Time deadline) override {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, Info(deadline));
    v1::Call call;
    call.mutable_delete_queue()->set_queue(name());
    call.mutable_delete_queue()->set_id(info.id());
    const absl::Status status = backend_->session.Invoke(call, deadline).status();
    // The call may have been repeated.
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::StatusOr<v1::QueueInfo> Info(absl::Time deadline) override {
    v1::Call call;
    call.mutable_get_queue()->set_queue(name());
    TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, backend_->session.Invoke(call, deadline));
    return reply.get_queue().queue();
  }

  absl::StatusOr<Queue> DeadLetters(absl::Time deadline) override {
    TOWLINE_ASSIGN_OR_RETURN(const v1::QueueInfo info, Info(deadline));
    auto store = std::make_shared<RemoteStore>(backend_, info.options().dead_letter_queue());
    TOWLINE_RETURN_IF_ERROR(
        store->Open(ToProto({.durable = info.options().durable()}), false, deadline));
    return Queue(std::move(store));
  }

 private:
  const std::shared_ptr<Backend> backend_;
};

}  // namespace
}  // namespace queue_internal

absl::StatusOr<Queue> AttachQueue(Client& client, absl::string_view name) {
  TOWLINE_RETURN_IF_ERROR(queue_internal::CheckQueueName(name));
  return Queue(
      std::make_shared<queue_internal::RemoteStore>(client_internal::BackendOf(client), name));
}

absl::StatusOr<Queue> OpenQueue(Client& client, absl::string_view name, const QueueOptions& options,
                                absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(Queue queue, AttachQueue(client, name));
  if (!options.dead_letter_queue.empty()) {
    TOWLINE_RETURN_IF_ERROR(queue_internal::CheckQueueName(options.dead_letter_queue));
  }
  v1::QueueOptions request = queue_internal::ToProto(options);
  request.set_durable(
      options.durable.value_or(client_internal::BackendOf(client)->options.durable));
  TOWLINE_RETURN_IF_ERROR(
      static_cast<queue_internal::RemoteStore&>(*queue.store()).Open(request, false, deadline));
  return queue;
}

absl::StatusOr<std::vector<v1::QueueInfo>> ListQueues(Client& client, absl::Time deadline) {
  v1::Call call;
  const auto page_of = [](const v1::Reply& reply) {
    return std::tie(reply.list_queues().queues(), reply.list_queues().next_page_token());
  };
  return client_internal::ReadPages<v1::QueueInfo>(client_internal::BackendOf(client)->session,
                                                   call, *call.mutable_list_queues(), deadline,
                                                   page_of);
}

}  // namespace towline
