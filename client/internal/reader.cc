#include "client/internal/reader.h"

#include <algorithm>
#include <utility>

#include "client/internal/requests.h"
#include "common/limits.h"
#include "common/status.h"

namespace towline::client_internal {
namespace {

absl::Status CancelledError() { return absl::CancelledError("the stream was cancelled"); }

}  // namespace

size_t Wait::OnSend() {
  if (cursor_.has_value()) {
    request().mutable_group()->set_id(cursor_->group_id());
    *request().mutable_cursor() = *cursor_;
    unacknowledged_bytes_ = kAcknowledgeBytes;  // A restart forgets what was acknowledged.
  }
  return Call::OnSend();
}

bool Wait::OnReply(v1::Reply& reply, const Envelope& envelope) {
  v1::WaitAllResponse& response = *reply.mutable_wait_all();
  const v1::PackedResults& packed = response.packed_results();
  if (packed.indices_size() != packed.outputs().sizes_size() || !SizesAddUp(packed.outputs())) {
    session_.Abandon(*this);
    OnError(absl::InternalError("the coordinator sent malformed results"));
    return true;
  }
  if (response.has_cursor()) cursor_ = response.cursor();
  uint64_t weight_bytes = response.ByteSizeLong();
  for (const v1::Result& result : response.results()) {
    if (result.output().has_blob()) weight_bytes += result.output().blob().size_bytes();
  }
  Chunk chunk{envelope, &response, weight_bytes};
  const bool news = chunk.size() > 0 || reply.last();
  OnChunk(std::move(chunk));
  return news;
}

void Wait::Consume(const Chunk& chunk) {
  consumed_position_ = std::max(consumed_position_, chunk.response->cursor().position());
  unacknowledged_bytes_ += chunk.weight_bytes;
  unacknowledged_results_ += chunk.size();
}

bool Wait::Acknowledge() {
  if (unacknowledged_bytes_ < kAcknowledgeBytes && unacknowledged_results_ < kAcknowledgeResults) {
    return false;
  }
  session_.Acknowledge(*this, consumed_position_);
  unacknowledged_bytes_ = 0;
  unacknowledged_results_ = 0;
  return true;
}

void Feed::OnChunk(Chunk chunk) {
  // The first response is often only a cursor, which is not worth a wake-up. Later ones without
  // results are passed on, because they too fill the window until they are consumed.
  const bool first = !std::exchange(heard_, true);
  if (first && chunk.size() == 0 && is_open()) return;
  chunks.push_back(std::move(chunk));
  changed_.SignalAll();
}

void Feed::OnError(absl::Status error) {
  status = std::move(error);
  changed_.SignalAll();
}

Reader::Reader(std::shared_ptr<Backend> backend, Options options)
    : backend_(std::move(backend)), options_(std::move(options)) {}

Reader::~Reader() {
  const Session::Lock lock(session());
  for (const std::shared_ptr<Feed>& feed : feeds_) session().Abandon(*feed);
}

void Reader::Read(const GroupRef& group, const WaitOptions& options) {
  const Session::Lock lock(session());
  const std::shared_ptr<Feed> feed = AddFeed();
  v1::WaitAllRequest& request = feed->request();
  request.set_order(ToProto(options.order));
  request.set_follow(options.follow);
  request.set_first_index(options.first_index);
  request.set_only_failed(options.only_failed);
  request.set_only_finished(options.only_finished);
  request.set_with_execution(options.with_execution);
  absl::Status status = WriteGroup(group, *request.mutable_group());
  status.Update(WriteIndices(options.indices, *request.mutable_indices()));
  if (!status.ok()) return End(std::move(status));
  session().Open(feed);
}

const std::shared_ptr<Feed>& Reader::AddFeed() {
  return feeds_.emplace_back(std::make_shared<Feed>(session(), changed_));
}

absl::StatusOr<RawResult> Reader::Next(absl::Time deadline) {
  if (cancelled_.load(std::memory_order_relaxed)) return CancelledError();
  if (attachment_.view.has_value() || attachment_.lease) attachment_ = {};
  while (!InHand()) {
    TOWLINE_RETURN_IF_ERROR(Take(std::min(deadline, options_.deadline)));
    if (chunk_.response == nullptr) return RawResult{};
  }
  v1::Result* result = &unpacked_;
  const Attachment* attachment = nullptr;
  if (packed_outputs_.done()) {
    result = chunk_.response->mutable_results(static_cast<int>(next_ - chunk_.packed_size()));
    if (result->output().has_blob()) {
      TOWLINE_ASSIGN_OR_RETURN(
          attachment_,
          backend_->Receive(*result, options_.handover, std::min(deadline, options_.deadline)));
      attachment = &attachment_;
    }
  } else {
    const absl::string_view data = packed_outputs_.Next();
    const absl::string_view type = packed_outputs_.type();
    Packet& output = *unpacked_.mutable_output();
    output.mutable_data()->assign(data.data(), data.size());
    if (output.type() != type) output.set_type(type.data(), type.size());
    unpacked_.set_index(chunk_.IndexAt(next_));
  }
  const uint64_t index = places_.empty() ? result->index() : places_[next_];
  ++next_;
  return RawResult{result, chunk_.response->cursor().group_id(), index, attachment};
}

bool Reader::Ready() {
  while (!InHand()) {
    const Session::Lock lock(session());
    if (!TryTake()) return false;
    if (chunk_.response == nullptr) break;
  }
  return true;
}

void Reader::Cancel() {
  cancelled_.store(true, std::memory_order_relaxed);
  const Session::Lock lock(session());
  End(CancelledError());
}

void Reader::End(absl::Status status) {
  if (end_.has_value()) return;
  end_ = std::move(status);
  for (const std::shared_ptr<Feed>& feed : std::exchange(feeds_, {})) session().Abandon(*feed);
  OnEnd();
  changed_.SignalAll();
}

bool Reader::InHand() {
  for (; next_ < places_.size() && places_[next_] == kNowhere; ++next_) {
    if (!packed_outputs_.done()) packed_outputs_.Next();
  }
  return chunk_.response != nullptr && next_ < chunk_.size();
}

bool Reader::TryTake() {
  if (origin_ != nullptr) {
    origin_->Consume(chunk_);
    origin_->Acknowledge();
    origin_ = nullptr;
    chunk_ = {};
    places_.clear();
    next_ = 0;
  }
  if (end_.has_value()) return true;
  std::erase_if(feeds_, [](const std::shared_ptr<Feed>& feed) {
    return !feed->is_open() && feed->status.ok() && feed->chunks.empty() && feed->places.empty();
  });
  Tend();

  const bool in_turn = options_.order == Order::kCompletion;
  const size_t candidates = in_turn ? feeds_.size() : std::min<size_t>(feeds_.size(), 1);
  for (size_t tried = 0; tried < candidates; ++tried) {
    const std::shared_ptr<Feed> feed = feeds_[in_turn ? turn_++ % candidates : 0];
    if (!feed->chunks.empty()) {
      origin_ = feed;
      chunk_ = std::move(feed->chunks.front());
      feed->chunks.pop_front();
      packed_outputs_ = PackReader(chunk_.response->packed_results().outputs());
      OnTake(*feed, chunk_, places_);
      return true;
    }
    if (!feed->is_open()) {
      End(feed->status.ok() ? absl::InternalError("the coordinator left out results")
                            : feed->status);
      return true;
    }
  }
  if (Exhausted()) End(absl::OkStatus());
  return end_.has_value();
}

absl::Status Reader::Take(absl::Time deadline) {
  const auto outcome = [this] { return chunk_.response == nullptr ? *end_ : absl::OkStatus(); };
  if (const Session::Lock lock(session()); TryTake()) return outcome();
  const Blocking blocking(options_.on_block);
  Session::Lock lock(session());
  TOWLINE_RETURN_IF_ERROR(lock.Await(changed_, [this] { return TryTake(); }, deadline, "a result"));
  return outcome();
}

}  // namespace towline::client_internal
