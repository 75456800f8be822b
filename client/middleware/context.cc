#include "client/middleware/context.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "google/protobuf/util/message_differencer.h"

namespace towline::middleware {
namespace {

// A value up to this size leaves its memory to the next step.
constexpr size_t kReusedBytes = 4 * kKiB;

}  // namespace

Packet* Context::Field::value() {
  if (state == State::kWritten) return &written;
  return state == State::kDefault && initial.has_value() ? &*initial : nullptr;
}

Context::Context(v1::ChainContext message) {
  const int64_t total_step = message.total_step();
  Reset(std::move(message));
  total_step_ = total_step;
}

bool Context::Has(absl::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return Find(name) != nullptr;
}

void Context::Erase(absl::string_view name) {
  v1::ContextChanges changes;
  changes.add_erased(std::string(name));
  Apply(std::move(changes));
}

void Context::Keep(absl::string_view name) {
  const std::scoped_lock lock(mutex_);
  fields_[name].kept = true;
}

v1::ChainContext Context::ToProto() const {
  v1::ChainContext message;
  const std::scoped_lock lock(mutex_);
  message.set_total_step(total_step());
  for (auto& [name, field] : fields_) {
    if (field.value() != nullptr) (*message.mutable_fields())[name] = *field.value();
    if (field.kept) message.add_kept(name);
  }
  std::sort(message.mutable_kept()->begin(), message.mutable_kept()->end());
  return message;
}

v1::ContextChanges Context::ChangesSince(const v1::ChainContext& before) const {
  v1::ContextChanges changes;
  const std::scoped_lock lock(mutex_);
  for (auto& [name, field] : fields_) {
    if (field.kept && !std::binary_search(before.kept().begin(), before.kept().end(), name)) {
      changes.add_kept(name);
    }
    if (field.value() == nullptr) continue;
    const auto old = before.fields().find(name);
    if (old == before.fields().end() ||
        !google::protobuf::util::MessageDifferencer::Equals(old->second, *field.value())) {
      (*changes.mutable_fields())[name] = *field.value();
    }
  }
  for (const auto& [name, unused] : before.fields()) {
    if (Find(name) == nullptr) changes.add_erased(name);
  }
  return changes;
}

void Context::Apply(v1::ContextChanges changes) {
  const std::scoped_lock lock(mutex_);
  for (auto& [name, packet] : *changes.mutable_fields()) MovePacket(packet, Overwrite(name));
  for (const std::string& name : changes.kept()) fields_[name].kept = true;
  for (const std::string& name : changes.erased()) {
    Field& field = fields_[name];
    field.state = Field::State::kErased;
    field.written = Packet();
  }
}

void Context::Fail(const absl::Status& error) {
  if (error.ok()) return;
  std::unique_lock lock(mutex_);
  failure_.Update(error);
  failed_ = true;
  std::stop_source stop = stop_;
  lock.unlock();
  stop.request_stop();  // It runs callbacks, which may use the context.
}

absl::Status Context::failure() const {
  if (!failed()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::stop_token Context::stop_token() const {
  const std::scoped_lock lock(mutex_);
  return stop_.get_token();
}

void Context::Reset(v1::ChainContext defaults) {
  const std::scoped_lock lock(mutex_);
  fields_.clear();
  for (auto& [name, packet] : *defaults.mutable_fields()) fields_[name].initial = std::move(packet);
  for (const std::string& name : defaults.kept()) fields_[name].kept = true;
  total_step_ = 0;
}

void Context::Renew() {
  const std::scoped_lock lock(mutex_);
  for (auto next = fields_.begin(); next != fields_.end();) {
    const auto entry = next++;
    Field& field = entry->second;
    if (field.kept) continue;
    // A name that a whole step has not used is forgotten, so that made-up names do not pile up.
    if (field.state == Field::State::kDefault && !field.initial.has_value()) {
      fields_.erase(entry);
      continue;
    }
    field.state = Field::State::kDefault;
    if (field.written.data().capacity() > kReusedBytes) field.written = Packet();
  }
  total_step_.store(total_step() + 1, std::memory_order_relaxed);
}

void Context::ClearFailure() {
  const std::scoped_lock lock(mutex_);
  if (failure_.ok()) return;
  failure_ = absl::OkStatus();
  failed_ = false;
  stop_ = std::stop_source();
}

Packet* Context::Find(absl::string_view name) const {
  const auto entry = fields_.find(name);
  return entry == fields_.end() ? nullptr : entry->second.value();
}

Packet& Context::Overwrite(absl::string_view name) {
  Field& field = fields_[name];
  field.state = Field::State::kWritten;
  field.written.Clear();
  return field.written;
}

absl::Status Context::Missing(absl::string_view name) {
  return absl::NotFoundError(absl::StrCat("the context has no field `", name,
                                          "`; set it earlier in the step, or give it a default"));
}

absl::Status Context::Unreadable(absl::string_view name, const absl::Status& cause) {
  return WithContext(cause, absl::StrCat("the context's field `", name, "`"));
}

}  // namespace towline::middleware
