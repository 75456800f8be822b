#include "worker/python/tenant.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/internal/backend.h"
#include "common/status.h"

namespace towline::python {

Tenant::Tenant(uint64_t group_id, Client& client)
    : topic_(absl::StrCat("towline.group.", group_id, ".output")),
      backend_(client_internal::BackendOf(client)),
      publisher_(client.NewPublisher()) {}

absl::StatusOr<std::shared_ptr<const internal::Spool>> Tenant::Fetch(uint64_t number,
                                                                     const v1::BlobRef& blob) {
  const absl::MutexLock downloading(&download_);
  if (const absl::MutexLock lock(&mutex_); objects_.contains(number)) return objects_[number];
  const auto object = std::make_shared<internal::Spool>();
  TOWLINE_RETURN_IF_ERROR(
      backend_->blobs.Get(blob, [&](absl::string_view piece) { return object->Append(piece); }));
  const absl::MutexLock lock(&mutex_);
  return objects_[number] = object;
}

void Tenant::Free(absl::string_view bits) {
  if (bits.empty()) return;
  const absl::MutexLock lock(&mutex_);
  std::erase_if(objects_, [bits](const auto& entry) {
    const uint64_t number = entry.first;
    return number / 8 < bits.size() && (bits[number / 8] >> number % 8 & 1) != 0;
  });
}

// An error means that the Executor or the worker has ended, so nobody would read them.
void Tenant::Publish(std::vector<Packet> events) {
  for (Packet& event : events) publisher_.Publish(topic_, std::move(event)).IgnoreError();
  publisher_.Flush().IgnoreError();
}

// GetGroup would count as use, and keep the group of an Executor that has vanished.
bool Tenant::IsGone() const {
  v1::Call call;
  call.mutable_publish()->set_topic(topic_);
  return absl::IsNotFound(backend_->session.Invoke(call, absl::InfiniteFuture()).status());
}

}  // namespace towline::python
