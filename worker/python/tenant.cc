#include "worker/python/tenant.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/internal/backend.h"

namespace towline::python {

Tenant::Tenant(uint64_t group_id, Client& client)
    : topics_(absl::StrCat("towline.group.", group_id, ".")),
      backend_(client_internal::BackendOf(client)),
      publisher_(client.NewPublisher()) {}

// An error means that the Executor or the worker has ended, so nobody would read them.
void Tenant::Publish(std::vector<Packet> events) {
  const std::string topic = topics_ + "output";
  for (Packet& event : events) publisher_.Publish(topic, std::move(event)).IgnoreError();
  publisher_.Flush().IgnoreError();
}

void Tenant::ListenForFreed(Client& client, absl::Time deadline) {
  if (const absl::MutexLock lock(&listening_mutex_); subscription_.has_value()) return;
  absl::StatusOr<Subscription<Packet>> made = client.Subscribe(
      {topics_ + "freed"}, {.from_start = true, .allow_gaps = true, .deadline = deadline});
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

// GetGroup would count as use, and keep the group of an Executor that has vanished.
bool Tenant::IsGone() const {
  v1::Call call;
  call.mutable_publish()->set_topic(topics_ + "output");
  return absl::IsNotFound(backend_->session.Invoke(call, absl::InfiniteFuture()).status());
}

}  // namespace towline::python
