#include "worker/python/tenant.h"

#include <map>
#include <utility>

#include "absl/time/clock.h"
#include "client/internal/backend.h"

namespace towline::python {

Tenant::Tenant(const Context& context, Client& client)
    : output_topic_(TopicOf(context.output_group, "output")),
      freed_topic_(TopicOf(context.tenant, "freed")),
      backend_(client_internal::BackendOf(client)),
      publisher_(client.NewPublisher()) {}

// An error means that the Executor or the worker has ended, so nobody would read them.
void Tenant::Publish(std::vector<Packet> events) {
  for (Packet& event : events) publisher_.Publish(output_topic_, std::move(event)).IgnoreError();
  publisher_.Flush().IgnoreError();
}

void Tenant::ListenForFreed(Client& client, absl::Time deadline) {
  if (const absl::MutexLock lock(&listening_mutex_); subscription_.has_value()) return;
  absl::StatusOr<Subscription<Packet>> made = client.Subscribe(
      {freed_topic_}, {.from_start = true, .allow_gaps = true, .deadline = deadline});
  const absl::MutexLock lock(&listening_mutex_);
  if (made.ok() && !subscription_.has_value()) subscription_ = *std::move(made);
}

std::shared_ptr<const std::string> Tenant::Freed() {
  const absl::MutexLock lock(&listening_mutex_);
  while (subscription_.has_value() && subscription_->ready()) {
    const absl::StatusOr<Event<Packet>> event = subscription_->Next(absl::InfinitePast());
    if (event.ok()) {
      freed_ = std::make_shared<const std::string>(event->value().data());
    } else if (!absl::IsDeadlineExceeded(event.status())) {
      subscription_.reset();  // The next fetch tries again.
    }
  }
  return freed_;
}

void Tenant::Cancel(const std::vector<Bequest>& will) const {
  constexpr absl::Duration kPatience = absl::Seconds(5);
  std::map<uint64_t, v1::Call> calls;
  for (const auto [group_id, index] : will) {
    v1::CancelRequest& cancel = *calls[group_id].mutable_cancel();
    cancel.mutable_group()->set_id(group_id);
    if (index != Bequest::kWholeGroup) cancel.add_indices(index);
  }
  for (const auto& [group_id, call] : calls) {
    backend_->session.Invoke(call, absl::Now() + kPatience).IgnoreError();
  }
}

// GetGroup would count as use, and keep the group of an Executor that has vanished.
bool Tenant::IsGone() const {
  v1::Call call;
  call.mutable_publish()->set_topic(freed_topic_);
  return absl::IsNotFound(backend_->session.Invoke(call, absl::InfiniteFuture()).status());
}

}  // namespace towline::python
