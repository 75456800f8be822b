#include "server/core/validate/validate.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/blob_name.h"
#include "common/limits.h"
#include "common/pack.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "server/core/base/notices.h"
#include "server/core/base/submit_inputs.h"
#include "server/core/validate/fields.h"

namespace towline::core {
namespace {

constexpr absl::Duration kLongestGrace = absl::Hours(1);

absl::Status ValidatePlacement(const google::protobuf::Map<std::string, std::string>& labels,
                               const google::protobuf::Map<std::string, uint32_t>& resources) {
  TOWLINE_RETURN_IF_ERROR(AtMost("the list of labels", labels.size(), kMaxLabels, "entries"));
  TOWLINE_RETURN_IF_ERROR(AtMost("the list of resources", resources.size(), kMaxLabels, "entries"));
  for (const auto& [name, value] : labels) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(name, "a label's name"));
    TOWLINE_RETURN_IF_ERROR(ValidateText(value, "a label's value"));
  }
  for (const auto& resource : resources) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(resource.first, "a resource's name"));
  }
  return absl::OkStatus();
}

absl::Status ValidateGroup(const v1::GroupRef& group) {
  if (group.has_name()) return ValidateName(group.name(), "`group.name`");
  if (group.has_token()) return ValidateName(group.token(), "`group.token`");
  if (group.has_id() || group.has_parent()) return absl::OkStatus();
  return Invalid("`group` needs a name, id, token or parent");
}

absl::Status ValidateOptions(const v1::TaskOptions& options) {
  TOWLINE_RETURN_IF_ERROR(ValidateDuration(options.retry_backoff(), "`options.retry_backoff`"));
  TOWLINE_RETURN_IF_ERROR(ValidateDuration(options.timeout(), "`options.timeout`"));
  if (options.has_timeout() && FromProto(options.timeout()) == absl::ZeroDuration()) {
    return Invalid("`options.timeout` is zero; leave it out for no limit");
  }
  if (options.at_most_once() && options.retries() > 0) {
    return Invalid("`options.at_most_once` excludes `options.retries`");
  }
  TOWLINE_RETURN_IF_ERROR(CheckSecretsSize(options.secrets()));
  if (options.has_yield_to()) {
    TOWLINE_RETURN_IF_ERROR(ValidateQueueName(options.yield_to().queue()));
    if (options.retries() > 0 && !options.yield_to().deterministic()) {
      return Invalid("only a generator that is `deterministic` can have `options.retries`");
    }
  }
  TOWLINE_RETURN_IF_ERROR(ValidateText(options.title(), "`options.title`"));
  if (options.has_cap()) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(options.cap().key(), "`options.cap.key`"));
    if (options.cap().running() == 0) return Invalid("`options.cap.running` is zero");
    if (options.without_slot()) return Invalid("`options.cap` excludes `options.without_slot`");
  }
  return ValidatePlacement(options.required_labels(), options.resources());
}

absl::Status ValidatePack(const v1::Pack& pack, absl::string_view field) {
  if (SizesAddUp(pack)) return WithContext(ValidateText(pack.type(), "`type`"), field);
  return Invalid("the `sizes` of ", field, " do not add up to the length of its `data`");
}

absl::Status ValidateKeys(const v1::SubmitRequest& request) {
  if (request.retry_before() != 0 && InputCount(request) > 0) {
    if (request.keys().empty()) return Invalid("`retry_before` needs `keys`");
    if (request.options().has_yield_to()) {
      return Invalid("`retry_before` excludes `options.yield_to`");
    }
  }
  if (request.keys().empty()) return absl::OkStatus();
  if (request.has_first_index()) return Invalid("`keys` excludes `first_index`");
  if (request.keys_size() != InputCount(request)) {
    return Invalid("there are ", request.keys_size(), " `keys` for ", InputCount(request),
                   " `inputs`");
  }
  for (const std::string& key : request.keys()) {
    if (key.empty()) return Invalid("a key is empty");
    TOWLINE_RETURN_IF_ERROR(AtMost("a key", key.size(), kMaxKeyBytes, "bytes"));
  }
  return absl::OkStatus();
}

absl::Status ValidatePins(const v1::SubmitRequest& request) {
  if (request.workers().empty()) return absl::OkStatus();
  TOWLINE_RETURN_IF_ERROR(
      AtMost("the broadcast", request.workers_size(), kMaxBroadcastWorkers, "workers"));
  if (request.workers_size() != 1 && request.workers_size() != InputCount(request)) {
    return Invalid("there are ", request.workers_size(), " `workers` for ", InputCount(request),
                   " `inputs`");
  }
  if (!request.keys().empty() || !request.options().required_labels().empty() ||
      !request.options().resources().empty()) {
    return Invalid("`workers` excludes `keys`, `options.required_labels` and `options.resources`");
  }
  if (request.options().has_cap() || request.options().without_slot()) {
    return Invalid("`workers` excludes `options.cap` and `options.without_slot`");
  }
  for (const v1::WorkerRef& worker : request.workers()) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(worker.name(), "a worker's name"));
    if (worker.has_host() && worker.incarnation() == 0) {
      return Invalid("a worker's `host` needs its `incarnation`");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateEdges(const v1::SubmitRequest& request) {
  if (!request.has_edges()) return absl::OkStatus();
  if (request.workers_size() > 1) return Invalid("`edges` excludes a broadcast");
  const v1::Edges& edges = request.edges();
  if (!edges.keys().empty() && (request.keys().empty() || !edges.indices().empty())) {
    return Invalid("`edges.keys` needs `keys`, and excludes `edges.indices`");
  }
  if (edges.counts_size() != InputCount(request)) {
    return Invalid("there are ", edges.counts_size(), " `edges.counts` for ", InputCount(request),
                   " `inputs`");
  }
  int64_t total = 0;
  for (const uint32_t count : edges.counts()) {
    TOWLINE_RETURN_IF_ERROR(AtMost("a task", size_t{count} + request.dependencies_size(),
                                   kMaxDependencies, "dependencies"));
    total += count;
  }
  if (total == edges.indices_size() + edges.keys_size()) return absl::OkStatus();
  return Invalid("`edges.counts` do not add up to the length of `edges.indices` or `edges.keys`");
}

absl::Status ValidateBlobs(const google::protobuf::RepeatedPtrField<v1::BlobRef>& blobs,
                           absl::string_view field, size_t limit) {
  for (const v1::BlobRef& blob : blobs) {
    if (blob.sha256().size() != kBlobNameBytes) {
      return Invalid("each `sha256` of ", field, " must have ", kBlobNameBytes, " bytes");
    }
  }
  return AtMost(field, blobs.size(), limit, "blobs");
}

// For Submit and Retry.
template <typename Request>
absl::Status ValidateContent(const Request& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateOptions(request.options()));
  TOWLINE_RETURN_IF_ERROR(Validate(request.shared(), "the shared packet", kMaxSharedBytes));
  for (const v1::Packet& input : request.inputs()) {
    TOWLINE_RETURN_IF_ERROR(Validate(input, "an input", kMaxPacketBytes));
  }
  return absl::OkStatus();
}

// For the requests that change a group.
template <typename Request>
absl::Status ValidateChange(const Request& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateGroup(request.group()));
  return ValidateText(request.request_id(), "`request_id`");
}

template <typename Request>
absl::Status ValidateSelection(const Request& request) {
  TOWLINE_RETURN_IF_ERROR(AtMost("`indices`", request.indices_size(), kMaxTasksPerCall, "tasks"));
  return ValidateChange(request);
}

// For a topic that a client changes.
absl::Status ValidateTopic(absl::string_view name) {
  TOWLINE_RETURN_IF_ERROR(ValidateAsciiName(name, "the topic", "._-/:"));
  if (!absl::StartsWith(name, kNoticePrefix) || GroupOfTopic(name)) return absl::OkStatus();
  return Invalid("the topic `", name, "` is reserved: those that begin with `", kNoticePrefix,
                 "` are the coordinator's own");
}

}  // namespace

absl::Status OverLimit(absl::string_view what, size_t amount, size_t limit,
                       absl::string_view unit) {
  return absl::ResourceExhaustedError(
      absl::StrCat(what, " has ", amount, " ", unit, ", over the limit of ", limit));
}

size_t SecretsBytes(const Secrets& secrets) {
  constexpr size_t kFramingBytes = 12;  // Three tags, and three lengths.
  size_t bytes = 0;
  for (const auto& [name, value] : secrets) bytes += name.size() + value.size() + kFramingBytes;
  return bytes;
}

absl::Status CheckSecretsSize(const Secrets& secrets) {
  return AtMost("the list of secrets", SecretsBytes(secrets), kMaxSecretsBytes, "bytes");
}

absl::Status CheckUncommitted(size_t bytes) {
  if (bytes <= kMaxUncommittedBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "over the limit of ", kMaxUncommittedBytes / kMiB, " MiB waiting for the disk; try again"));
}

absl::Status Validate(const v1::Packet& packet, absl::string_view field, size_t max_bytes) {
  constexpr size_t kFramingBytes = 8;
  if (IsPlain(packet) && packet.data().size() + kFramingBytes <= max_bytes) return absl::OkStatus();

  if (const size_t bytes = packet.ByteSizeLong(); bytes > max_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        OverLimit(field, bytes, max_bytes, "bytes").message(), "; send larger data as a blob"));
  }
  absl::Status status = ValidateText(packet.type(), "`type`");
  size_t metadata_bytes = 0;
  for (const auto& [key, value] : packet.metadata()) {
    metadata_bytes += key.size() + value.size();
    if (!IsUtf8(key) || !IsUtf8(value)) status.Update(Invalid("`metadata` must be UTF-8"));
  }
  status.Update(AtMost("`metadata`", metadata_bytes, kMaxMetadataBytes, "bytes"));
  if (packet.has_blob() && !packet.data().empty()) status.Update(Invalid("`blob` excludes `data`"));
  if (packet.has_blob() && packet.blob().sha256().size() != kBlobNameBytes) {
    status.Update(Invalid("`blob.sha256` must have ", kBlobNameBytes, " bytes"));
  }
  constexpr size_t kTagAndLengthBytes = 5;
  if (const v1::BlobRef& blob = packet.blob(); blob.stands_in()) {
    const size_t rest_bytes = packet.ByteSizeLong() - blob.ByteSizeLong() + kTagAndLengthBytes;
    if (blob.size_bytes() > max_bytes - rest_bytes) {
      status.Update(Invalid("`blob.stands_in` is set, but the content would not fit in `data`"));
    }
  }
  return WithContext(status, field);
}

absl::Status Validate(const v1::SubmitRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateChange(request));
  TOWLINE_RETURN_IF_ERROR(ValidateDuration(request.group_options().keep(), "`group_options.keep`"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`inputs`", InputCount(request), kMaxTasksPerCall, "tasks"));
  TOWLINE_RETURN_IF_ERROR(
      AtMost("`dependencies`", request.dependencies_size(), kMaxDependencies, "tasks"));
  TOWLINE_RETURN_IF_ERROR(
      AtMost("the note", request.group_options().note().size(), kMaxNoteBytes, "bytes"));
  TOWLINE_RETURN_IF_ERROR(ValidatePack(request.packed_inputs(), "`packed_inputs`"));
  TOWLINE_RETURN_IF_ERROR(ValidateKeys(request));
  TOWLINE_RETURN_IF_ERROR(ValidateEdges(request));
  TOWLINE_RETURN_IF_ERROR(ValidateBlobs(request.blobs(), "`blobs`", kMaxBlobsPerTask));
  // A call that only makes the group gives it its secrets.
  if (InputCount(request) == 0) return CheckSecretsSize(request.options().secrets());

  TOWLINE_RETURN_IF_ERROR(ValidateName(request.handler(), "`handler`"));
  TOWLINE_RETURN_IF_ERROR(ValidatePins(request));
  for (PackReader inputs(request.packed_inputs()); !inputs.done();) {
    const absl::string_view data = inputs.Next();
    if (data.size() <= kMaxPackedBytes) continue;
    v1::Packet input;
    input.set_data(data.data(), data.size());
    input.set_type(request.packed_inputs().type());
    TOWLINE_RETURN_IF_ERROR(Validate(input, "an input", kMaxPacketBytes));
  }
  return ValidateContent(request);
}

absl::Status Validate(const v1::RetryRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateSelection(request));
  TOWLINE_RETURN_IF_ERROR(AtMost("the note", request.note().size(), kMaxNoteBytes, "bytes"));
  if (!request.inputs().empty() && request.inputs_size() != request.indices_size()) {
    return Invalid("there are ", request.inputs_size(), " `inputs` for ", request.indices_size(),
                   " `indices`");
  }
  if (request.even_if_succeeded() && request.indices().empty()) {
    return Invalid("`even_if_succeeded` needs `indices`");
  }
  if (request.options().has_yield_to()) return Invalid("Retry cannot set `options.yield_to`");
  return ValidateContent(request);
}

absl::Status Validate(const v1::ForgetRequest& request) {
  if (request.ranges_size() % 2 != 0 || !std::ranges::is_sorted(request.ranges())) {
    return Invalid("`ranges` must be pairs that ascend");
  }
  TOWLINE_RETURN_IF_ERROR(AtMost("`ranges`", request.ranges_size() / 2, kMaxTasksPerCall, "pairs"));
  return ValidateGroup(request.group());
}

absl::Status Validate(const v1::LeaseBlobsRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateBlobs(request.end(), "`end`", kMaxLeasesPerCall));
  return ValidateBlobs(request.begin(), "`begin`", kMaxLeasesPerCall);
}

absl::Status Validate(const v1::GetTasksRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateGroup(request.group()));
  if (!request.indices().empty() && !request.keys().empty()) {
    return Invalid("`indices` excludes `keys`");
  }
  return AtMost("the request", request.indices_size() + request.keys_size(), kMaxTasksPerCall,
                "tasks");
}

absl::Status Validate(const v1::WaitAllRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateGroup(request.group()));
  if (!v1::Order_IsValid(request.order())) return Invalid("`order` has an unknown value");
  if (!request.indices().empty() && (request.follow() || request.first_index() != 0)) {
    return Invalid("`indices` excludes `follow` and `first_index`");
  }
  if (request.only_finished() && request.follow()) {
    return Invalid("`only_finished` excludes `follow`");
  }
  return AtMost("`indices`", request.indices_size(), kMaxTasksPerCall, "tasks");
}

absl::Status Validate(const v1::PublishRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateTopic(request.topic()));
  TOWLINE_RETURN_IF_ERROR(ValidateText(request.publisher(), "`publisher`"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`events`", request.events_size(), kMaxEventsPerCall, "events"));
  if (request.first_sequence() != 0 && request.publisher().empty()) {
    return Invalid("`first_sequence` needs `publisher`");
  }
  if (request.first_sequence() > UINT64_MAX - kMaxEventsPerCall) {
    return Invalid("`first_sequence` is too large");
  }
  const v1::TopicOptions& options = request.options();
  if (options.has_max_age()) {
    TOWLINE_RETURN_IF_ERROR(ValidateDuration(options.max_age(), "`options.max_age`"));
    if (FromProto(options.max_age()) == absl::ZeroDuration()) {
      return Invalid("`options.max_age` is zero; leave it out for the default");
    }
  }
  if (options.keep_latest() &&
      (options.has_max_age() || options.max_bytes() != 0 || options.max_events() != 0)) {
    return Invalid("`options.keep_latest` excludes `max_age`, `max_bytes` and `max_events`");
  }
  for (const v1::Packet& event : request.events()) {
    TOWLINE_RETURN_IF_ERROR(Validate(event, "an event", kMaxPacketBytes));
  }
  return absl::OkStatus();
}

absl::Status Validate(const v1::SubscribeRequest& request) {
  if (request.topics().empty()) return Invalid("`topics` is empty");
  TOWLINE_RETURN_IF_ERROR(AtMost("`topics`", request.topics_size(), kMaxGlobs, "globs"));
  for (const std::string& glob : request.topics()) {
    TOWLINE_RETURN_IF_ERROR(ValidateAsciiName(glob, "the glob", "._-/:*?"));
  }
  if (!v1::Start_IsValid(request.start())) return Invalid("`start` has an unknown value");
  return ValidateText(request.exclude_publisher(), "`exclude_publisher`");
}

absl::Status Validate(const v1::JoinTeamRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateName(request.team(), "`team`"));
  TOWLINE_RETURN_IF_ERROR(ValidateName(request.incarnation(), "`incarnation`"));
  if (request.size() == 0) return Invalid("`size` is zero");
  TOWLINE_RETURN_IF_ERROR(AtMost("the team", request.size(), kMaxTeamSize, "nodes"));
  if (request.node_id() >= request.size()) {
    return Invalid("`node_id` is ", request.node_id(), ", but must be below the team's size of ",
                   request.size());
  }
  TOWLINE_RETURN_IF_ERROR(ValidateText(request.role(), "`role`"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`labels`", request.labels_size(), kMaxLabels, "entries"));
  size_t bytes = request.role().size();
  for (const std::string& label : request.labels()) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(label, "a label"));
    bytes += label.size();
  }
  TOWLINE_RETURN_IF_ERROR(AtMost("the node", bytes, kMaxNodeBytes, "bytes of role and labels"));
  TOWLINE_RETURN_IF_ERROR(ValidateDuration(request.grace(), "`grace`", kLongestGrace));
  return ValidateDuration(request.recovery(), "`recovery`", kLongestGrace);
}

absl::Status Validate(const v1::BarrierRequest& request) {
  TOWLINE_RETURN_IF_ERROR(ValidateName(request.incarnation(), "`incarnation`"));
  if (request.number() == 0) return Invalid("`number` is zero; barriers count from 1");
  return ValidateDuration(request.timeout(), "`timeout`");
}

absl::Status Validate(const v1::CancelRequest& request) { return ValidateSelection(request); }

absl::Status Validate(const v1::ReleaseRequest& request) { return ValidateChange(request); }

absl::Status Validate(const v1::GetGroupRequest& request) { return ValidateGroup(request.group()); }

absl::Status Validate(const v1::ListWorkersRequest& request) {
  return ValidateText(request.page_token(), "`page_token`");
}

absl::Status Validate(const v1::DrainWorkerRequest& request) {
  return ValidateName(request.name(), "`name`");
}

absl::Status Validate(const v1::DeleteTopicRequest& request) {
  return ValidateTopic(request.topic());
}

absl::Status Validate(const v1::ListTopicsRequest& request) {
  return ValidateText(request.page_token(), "`page_token`");
}

absl::Status Validate(const v1::LeaveTeamRequest& request) {
  return ValidateName(request.incarnation(), "`incarnation`");
}

absl::Status Validate(const v1::PackedOutcomes& outcomes) {
  const int count = outcomes.outputs().sizes_size();
  if (outcomes.attempt_ids_size() != count || outcomes.run_nanos_size() != count) {
    return Invalid("`packed_outcomes` has ", outcomes.attempt_ids_size(), " `attempt_ids` and ",
                   outcomes.run_nanos_size(), " `run_nanos` for ", count, " `outputs`");
  }
  return ValidatePack(outcomes.outputs(), "`packed_outcomes.outputs`");
}

absl::Status Validate(const v1::Hello& hello) {
  TOWLINE_RETURN_IF_ERROR(ValidateText(hello.name(), "`name`"));
  if (hello.handlers().empty()) return Invalid("`handlers` is empty");
  TOWLINE_RETURN_IF_ERROR(AtMost("`handlers`", hello.handlers_size(), kMaxHandlers, "names"));
  for (const std::string& handler : hello.handlers()) {
    TOWLINE_RETURN_IF_ERROR(ValidateName(handler, "a handler's name"));
  }
  TOWLINE_RETURN_IF_ERROR(AtMost("the worker", hello.slots(), kMaxSlots, "slots"));
  TOWLINE_RETURN_IF_ERROR(AtMost("`claims`", hello.claims_size(), kMaxClaims, "attempts"));
  TOWLINE_RETURN_IF_ERROR(ValidatePlacement(hello.labels(), hello.resources()));

  const v1::Capabilities& capabilities = hello.capabilities();
  if (capabilities.has_adoption_grace() && (hello.name().empty() || hello.incarnation() == 0)) {
    return Invalid("`adoption_grace` needs `name` and `incarnation`");
  }
  if (!capabilities.has_adoption_grace() && !hello.claims().empty()) {
    return Invalid("`claims` needs `adoption_grace`");
  }
  if (!capabilities.has_adoption_grace() && hello.has_host()) {
    return Invalid("`host` needs `adoption_grace`");
  }
  return ValidateDuration(capabilities.adoption_grace(), "`adoption_grace`", kLongestGrace);
}

}  // namespace towline::core
