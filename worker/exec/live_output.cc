#include "worker/exec/live_output.h"

#include <algorithm>
#include <limits>
#include <system_error>

#include "absl/random/random.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/net/channel.h"
#include "worker/machine/monotonic.h"

namespace towline::internal {
namespace {

constexpr absl::Duration kFirstAfter = absl::Milliseconds(250);
constexpr absl::Duration kPeriod = absl::Milliseconds(100);

// By then the result is stored, so that a worker's death leaves the one or the other.
constexpr absl::Duration kDeleteAfter = absl::Seconds(2);

constexpr absl::Duration kExitPatience = absl::Milliseconds(300);

// A stream gets one chunk in each period, so a chatty task cannot crowd out the others.
constexpr size_t kChunkBytes = 64 * kKiB;
constexpr size_t kMaxPendingBytes = kMiB;
constexpr uint64_t kTopicBytes = 8 * kMiB;

// Past this, as in an outage, the last output of a task is only in its result.
constexpr size_t kMaxEndedFeeds = 4096;

void GiveRunId(v1::OutputChunk& label) {
  if (label.run_id() != 0) return;
  label.set_run_id(
      absl::Uniform<uint64_t>(absl::BitGen(), 1, std::numeric_limits<uint64_t>::max()));
}

}  // namespace

void LiveOutput::Pending::KeepLast(size_t bytes) {
  const size_t surplus = data.size() - std::min(data.size(), bytes);
  data.erase(0, surplus);
  offset += surplus;
}

LiveOutput::Run::Run(LiveOutput& owner, const TaskContext& context)
    : owner_(owner), context_(context), start_(MonotonicNow()) {}

void LiveOutput::Run::Append(v1::OutputStream stream, absl::string_view piece) {
  const absl::MutexLock lock(&owner_.mutex_);
  if (!feed_.has_value()) {
    Feed feed = {.due = start_ + kFirstAfter};
    feed.topic = absl::StrCat(OutputTopicPrefix(context_.task().group_id()), context_.index());
    feed.label.set_index(context_.index());
    feed.label.set_generation(context_.generation());
    feed.label.set_attempt(context_.attempt());
    feed_ = owner_.feeds_.insert(owner_.feeds_.end(), std::move(feed));
    try {
      if (!owner_.thread_.joinable()) owner_.thread_ = std::thread(&LiveOutput::Pump, &owner_);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next run tries again.
    }
  }
  Pending& pending = (*feed_)->pending[stream == v1::OUTPUT_STREAM_STDOUT ? 0 : 1];
  absl::StrAppend(&pending.data, piece);
  if (pending.data.size() > kMaxPendingBytes) {
    if (pending.offset == 0) pending.opening = pending.data.substr(0, kChunkBytes);
    pending.KeepLast(kChunkBytes);
  }
  owner_.has_work_ = true;
}

uint64_t LiveOutput::Run::End() {
  if (!feed_.has_value()) return 0;
  const absl::MutexLock lock(&owner_.mutex_);
  Feed& feed = **feed_;
  if (context_.cancelled()) {
    // The result may be thrown away, and the worker may be leaving.
    for (Pending& pending : feed.pending) pending.KeepLast(2 * kChunkBytes);
    GiveRunId(feed.label);
    feed.due = absl::ZeroDuration();
    owner_.hurry_ = true;
  } else if (feed.label.run_id() == 0) {
    owner_.feeds_.erase(*std::exchange(feed_, std::nullopt));
    return 0;
  }
  return feed.label.run_id();
}

LiveOutput::Run::~Run() {
  if (!feed_.has_value()) return;
  const absl::MutexLock lock(&owner_.mutex_);
  if (owner_.ended_feeds_ >= kMaxEndedFeeds) {
    owner_.feeds_.erase(*feed_);
    return;
  }
  Feed& feed = **feed_;
  const bool obsolete =
      succeeded_ && !context_.cancelled() && context_.attempt() == 1 && context_.generation() == 0;
  for (Pending& pending : feed.pending) {
    pending.KeepLast(obsolete ? 0 : 2 * kChunkBytes);
    pending.data.shrink_to_fit();
  }
  feed.state = obsolete ? Feed::State::kObsolete : Feed::State::kEnded;
  feed.due = obsolete ? MonotonicNow() + kDeleteAfter : absl::ZeroDuration();
  ++owner_.ended_feeds_;
  owner_.has_work_ = true;
}

LiveOutput::~LiveOutput() {
  if (!thread_.joinable()) return;
  Client* client = nullptr;
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = hurry_ = has_work_ = true;
    mutex_.AwaitWithTimeout(absl::Condition(&stopped_), kExitPatience);
    stopped_ = true;
    client = client_.get();
  }
  // This also ends whatever the thread waits for.
  if (client != nullptr) client->Close(absl::Now()).IgnoreError();
  thread_.join();
}

void LiveOutput::Pump() {
  const PublishOptions options = {.topic = TopicOptions{.max_bytes = kTopicBytes}};
  while (AwaitRound()) {
    // A publisher for each, since the refusal of one event would cost the next its place.
    std::vector<Publisher> publishers;
    for (const Delivery& delivery : TakeChunks()) {
      Client* client = Connect();
      if (client == nullptr) break;
      publishers.push_back(client->NewPublisher());
      publishers.back().Publish(delivery.topic, delivery.chunk, options).IgnoreError();
    }
    for (Publisher& publisher : publishers) publisher.Flush().IgnoreError();

    for (const absl::Duration end = MonotonicNow() + kPeriod; MonotonicNow() < end;) {
      const std::optional<std::string> topic = TakeObsoleteTopic();
      Client* client = topic.has_value() ? Connect() : nullptr;
      if (client == nullptr) break;
      client->DeleteTopic(*topic).IgnoreError();
    }
  }
}

bool LiveOutput::AwaitRound() {
  const absl::MutexLock lock(&mutex_);
  if (stopping_) {
    stopped_ |= std::ranges::all_of(
        feeds_, [](const Feed& feed) { return feed.state == Feed::State::kObsolete; });
    return !stopped_;
  }
  mutex_.Await(absl::Condition(&has_work_));
  mutex_.AwaitWithTimeout(absl::Condition(&hurry_), kPeriod);
  has_work_ = hurry_ = false;
  return true;
}

std::vector<LiveOutput::Delivery> LiveOutput::TakeChunks() {
  std::vector<Delivery> deliveries;
  const absl::Duration now = MonotonicNow();
  const absl::MutexLock lock(&mutex_);
  for (auto feed = feeds_.begin(); feed != feeds_.end();) {
    bool more = feed->state == Feed::State::kObsolete;
    for (const v1::OutputStream stream : {v1::OUTPUT_STREAM_STDOUT, v1::OUTPUT_STREAM_STDERR}) {
      Pending& pending = feed->pending[stream == v1::OUTPUT_STREAM_STDOUT ? 0 : 1];
      if (!pending.data.empty() && now >= feed->due) {
        GiveRunId(feed->label);
        v1::OutputChunk& chunk = deliveries.emplace_back(Delivery{feed->topic, feed->label}).chunk;
        chunk.set_stream(stream);
        chunk.mutable_data()->swap(pending.opening);
        if (chunk.data().empty()) {
          chunk.set_offset(pending.offset);
          chunk.set_data(pending.data.substr(0, kChunkBytes));
          pending.KeepLast(pending.data.size() - chunk.data().size());
        }
      }
      more |= !pending.data.empty();
    }
    has_work_ |= more;
    const bool done = !more && feed->state == Feed::State::kEnded;
    if (done) --ended_feeds_;
    feed = done ? feeds_.erase(feed) : std::next(feed);
  }
  return deliveries;
}

std::optional<std::string> LiveOutput::TakeObsoleteTopic() {
  const absl::Duration now = MonotonicNow();
  const absl::MutexLock lock(&mutex_);
  const auto feed = std::ranges::find_if(feeds_, [now](const Feed& each) {
    return each.state == Feed::State::kObsolete && now >= each.due;
  });
  if (feed == feeds_.end() || stopping_) return std::nullopt;
  std::string topic = std::move(feed->topic);
  feeds_.erase(feed);
  --ended_feeds_;
  return topic;
}

Client* LiveOutput::Connect() {
  const absl::MutexLock lock(&mutex_);
  if (stopped_) return nullptr;
  if (client_ == nullptr) {
    absl::StatusOr<std::shared_ptr<Channel>> channel = Channel::Create(endpoint_);
    if (channel.ok()) client_ = std::make_unique<Client>(*std::move(channel));
  }
  return client_.get();
}

}  // namespace towline::internal
