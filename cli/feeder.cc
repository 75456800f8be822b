#include "cli/feeder.h"

#include <utility>
#include <vector>

#include "common/status.h"

namespace towline::cli {

Feeder::Feeder(MapStream<>& stream, Separator separator, bool keyed)
    : stream_(stream), thread_([=, this] { Feed(separator, keyed); }) {}

Feeder::~Feeder() {
  Stop();
  stream_.Cancel();
  thread_.join();
}

void Feeder::Stop() {
  stopped_ = true;
  stop_.Set();
}

std::string Feeder::TakeItem(uint64_t position) {
  const absl::MutexLock lock(&mutex_);
  auto item = items_.extract(position);
  return item.empty() ? "" : std::move(item.mapped());
}

bool Feeder::ended() const {
  const absl::MutexLock lock(&mutex_);
  return end_.has_value();
}

absl::Status Feeder::status() const {
  const absl::MutexLock lock(&mutex_);
  return end_.value_or(absl::OkStatus());
}

void Feeder::Feed(Separator separator, bool keyed) {
  ItemKeys keys;
  uint64_t position = 0;
  const absl::Status status = ReadItems(separator, stop_, [&](std::string item) {
    if (stopped_) return absl::CancelledError("stopped");
    {
      const absl::MutexLock lock(&mutex_);
      items_.emplace(position++, item);
    }
    if (!keyed) return stream_.Push(std::move(item));
    const std::string key = keys.Next(item);
    return stream_.Push(std::move(item), key);
  });
  {
    const absl::MutexLock lock(&mutex_);
    end_ = stopped_ && absl::IsCancelled(status) ? absl::OkStatus() : status;
  }
  stream_.Finish();
}

absl::StatusOr<uint64_t> EnqueueItems(Client& client, const GroupRef& group,
                                      const std::string& handler, SubmitOptions options,
                                      Separator separator) {
  ItemKeys keys;
  std::vector<std::string> batch;
  uint64_t count = 0;
  ItemSplitter splitter(separator, [&](std::string item) {
    options.keys.push_back(keys.Next(item));
    batch.push_back(std::move(item));
    return absl::OkStatus();
  });
  // Each piece of the input is a batch, so a slow source's items start as they come.
  const auto send = [&](absl::Status split) {
    if (batch.empty()) return split;
    TOWLINE_RETURN_IF_ERROR(client.Enqueue(group, handler, batch, options).status());
    count += batch.size();
    batch.clear();
    options.keys.clear();
    return split;
  };
  TOWLINE_RETURN_IF_ERROR(
      ReadStdin(Latch(), [&](absl::string_view piece) { return send(splitter.Add(piece)); }));
  TOWLINE_RETURN_IF_ERROR(send(splitter.Finish()));
  return count;
}

}  // namespace towline::cli
