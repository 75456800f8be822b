// The validators of the requests of QueueService.

#include "absl/container/flat_hash_set.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/validate/fields.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

constexpr absl::Duration kLongestLease = absl::Hours(24);
constexpr uint32_t kMaxLosses = 100;

// For Get, Ack and Hold.
template <typename Request>
absl::Status ValidateConsumer(const Request& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateQueueName(request.queue()));
  TOWLINE_RETURN_IF_ERROR(ValidateText(request.consumer().name(), "`consumer.name`"));
  return ValidateDuration(request.consumer().lease(), "`consumer.lease`", kLongestLease);
}

absl::Status ValidateRanges(const google::protobuf::RepeatedPtrField<v1::ItemRange>& ranges,
                            absl::string_view field) {
  uint64_t count = 0;
  for (const v1::ItemRange& range : ranges) {
    if (range.count() == 0) return Invalid(field, " has a range with a `count` of zero");
    if (range.first() > INT64_MAX) return Invalid(field, " has a number that no item has");
    count += range.count();
  }
  return AtMost(field, count, kMaxItemsPerCall, "items");
}

// For the two lists of an Exchange.
template <typename Request>
absl::Status ValidateParts(const google::protobuf::RepeatedPtrField<Request>& parts,
                           absl::string_view field) {
  TOWLINE_RETURN_IF_ERROR(AtMost(field, parts.size(), kMaxQueuesPerExchange, "queues"));
  absl::flat_hash_set<absl::string_view> queues;
  for (const Request& part : parts) {
    TOWLINE_RETURN_IF_ERROR(Validate(part));
    if (!queues.insert(part.queue()).second) {
      return Invalid("queue `", part.queue(), "` is in ", field, " twice");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const v1::OpenQueueRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateQueueName(request.queue()));
  const v1::QueueOptions& options = request.options();
  TOWLINE_RETURN_IF_ERROR(
      AtMost("`options.max_items`", options.max_items(), kMaxQueueItems, "items"));
  TOWLINE_RETURN_IF_ERROR(
      AtMost("`options.max_losses`", options.max_losses(), kMaxLosses, "losses"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`options.writers`", options.writers(), kMaxWriters, "writers"));
  if (options.has_keep() && FromProto(options.keep()) == absl::ZeroDuration()) {
    return Invalid("`options.keep` is zero; leave it out for the default");
  }
  TOWLINE_RETURN_IF_ERROR(ValidateDuration(options.keep(), "`options.keep`"));
  if (options.dead_letter_queue() == request.queue()) {
    return Invalid("a queue cannot be its own `dead_letter_queue`");
  }
  if (options.dead_letter_queue().empty()) return absl::OkStatus();
  return WithContext(ValidateQueueName(options.dead_letter_queue()), "`dead_letter_queue`");
}

absl::Status Validate(const v1::PutRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateQueueName(request.queue()));
  TOWLINE_RETURN_IF_ERROR(ValidateText(request.producer(), "`producer`"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`items`", request.items_size(), kMaxItemsPerCall, "items"));
  if (request.has_task() && !request.producer().empty()) {
    return Invalid("`task` excludes `producer`");
  }
  if (request.first_sequence() != 0 && !request.has_task() && request.producer().empty()) {
    return Invalid("`first_sequence` needs `producer` or `task`");
  }
  if (request.first_sequence() > UINT64_MAX - kMaxItemsPerCall) {
    return Invalid("`first_sequence` is too large");
  }
  for (const v1::Packet& item : request.items()) {
    TOWLINE_RETURN_IF_ERROR(Validate(item, "an item", kMaxPacketBytes));
  }
  return ValidateDuration(request.wait(), "`wait`");
}

absl::Status Validate(const v1::AckRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateConsumer(request));
  if (!request.returned().empty() && request.consumer().name().empty()) {
    return Invalid("`returned` needs `consumer.name`");
  }
  TOWLINE_RETURN_IF_ERROR(ValidateRanges(request.items(), "`items`"));
  return ValidateRanges(request.returned(), "`returned`");
}

absl::Status Validate(const v1::ExchangeRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateParts(request.acks(), "`acks`"));
  TOWLINE_RETURN_IF_ERROR(ValidateParts(request.puts(), "`puts`"));
  return ValidateDuration(request.wait(), "`wait`");
}

absl::Status Validate(const v1::HoldRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateConsumer(request));
  if (request.consumer().name().empty()) return Invalid("Hold needs `consumer.name`");
  return ValidateRanges(request.items(), "`items`");
}

absl::Status Validate(const v1::GetRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateConsumer(request));
  return ValidateDuration(request.wait(), "`wait`");
}

absl::Status Validate(const v1::CloseQueueRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateQueueName(request.queue()));
  return ValidateText(request.writer(), "`writer`");
}

absl::Status Validate(const v1::DeleteQueueRequest& request) {
  return ValidateQueueName(request.queue());
}

absl::Status Validate(const v1::GetQueueRequest& request) {
  return ValidateQueueName(request.queue());
}

absl::Status Validate(const v1::ListQueuesRequest& request) {
  return ValidateText(request.page_token(), "`page_token`");
}

}  // namespace towline::core
