#include "cli/input/feeder.h"

#include <algorithm>
#include <utility>

#include "absl/time/time.h"
#include "common/status.h"

namespace towline::cli {
namespace {

constexpr absl::Duration kSignalPollInterval = absl::Milliseconds(50);

}  // namespace

Feeder::Feeder(RecordOptions options)
    : thread_([this, options = std::move(options)] { Read(options); }) {}

Feeder::~Feeder() {
  Stop();
  Join().IgnoreError();
}

absl::StatusOr<std::optional<CommandItem>> Feeder::Peek() {
  const absl::MutexLock lock(&mutex_);
  while (!first_.has_value()) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    changed_.WaitWithTimeout(&mutex_, kSignalPollInterval);
  }
  return *first_;
}

void Feeder::Start(Sink sink, std::function<void()> on_end) {
  const absl::MutexLock lock(&mutex_);
  sink_ = std::move(sink);
  on_end_ = std::move(on_end);
  started_ = true;
  changed_.SignalAll();
}

void Feeder::Stop() {
  const absl::MutexLock lock(&mutex_);
  stopped_ = true;
  stop_.Set();
  changed_.SignalAll();
}

absl::Status Feeder::Join() {
  if (thread_.joinable()) thread_.join();
  return stopped_ && absl::IsCancelled(status_) ? absl::OkStatus() : status_;
}

void Feeder::Read(const RecordOptions& options) {
  std::vector<CommandItem> batch;
  const auto collect = [&batch](CommandItem item) {
    batch.push_back(std::move(item));
    return absl::OkStatus();
  };
  const auto hand_on = [this, &batch] {
    if (batch.empty()) return absl::OkStatus();
    absl::Status status =
        AwaitStart(batch.front()) && !stopped_ ? sink_(batch) : absl::CancelledError("stopped");
    batch.clear();
    return status;
  };
  status_ = ReadRecords(options, stop_, collect, hand_on);
  complete_ = status_.ok();
  if (status_.ok() ? AwaitStart(std::nullopt) : AwaitStart(status_)) on_end_();
}

bool Feeder::AwaitStart(absl::StatusOr<std::optional<CommandItem>> first) {
  const absl::MutexLock lock(&mutex_);
  if (!first_.has_value()) first_ = std::move(first);
  changed_.SignalAll();
  while (!started_ && !stopped_) changed_.Wait(&mutex_);
  return started_;
}

void PendingItems::Add(CommandItem item) {
  const absl::MutexLock lock(&mutex_);
  items_[next_++] = std::move(item);
}

CommandItem PendingItems::Take(uint64_t position) {
  const absl::MutexLock lock(&mutex_);
  auto item = items_.extract(position);
  return item.empty() ? CommandItem() : std::move(item.mapped());
}

bool PendingItems::Has(const CommandItem& item) const {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(items_, [&item](const auto& entry) {
    return entry.second.text == item.text ||
           (!item.fields.empty() && std::ranges::is_permutation(entry.second.fields, item.fields));
  });
}

}  // namespace towline::cli
