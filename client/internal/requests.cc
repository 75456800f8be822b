#include "client/internal/requests.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/time.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"

namespace towline::client_internal {
namespace {

// How long an anonymous group outlives a client that has vanished, on top of the client's patience.
constexpr absl::Duration kAnonymousKeep = absl::Minutes(1);
constexpr absl::Duration kLongestAnonymousKeep = absl::Hours(24);

absl::Status CheckText(absl::string_view what, absl::string_view text, size_t max_bytes) {
  TOWLINE_RETURN_IF_ERROR(CheckLimit(what, text.size(), max_bytes, "bytes"));
  if (IsUtf8(text) && std::ranges::none_of(text, absl::ascii_iscntrl)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " must be UTF-8 without control characters"));
}

absl::Status WritePlacement(const SubmitOptions& options, v1::SubmitRequest& request) {
  TOWLINE_RETURN_IF_ERROR(
      CheckLimit("required_labels", options.required_labels.size(), kMaxLabels, "entries"));
  TOWLINE_RETURN_IF_ERROR(CheckLimit("resources", options.resources.size(), kMaxLabels, "entries"));
  for (const auto& [name, value] : options.required_labels) {
    TOWLINE_RETURN_IF_ERROR(CheckName("a label's name", name));
    TOWLINE_RETURN_IF_ERROR(CheckText("a label's value", value, kMaxNameBytes));
    (*request.mutable_options()->mutable_required_labels())[name] = value;
  }
  for (const auto& [name, units] : options.resources) {
    TOWLINE_RETURN_IF_ERROR(CheckName("a resource's name", name));
    (*request.mutable_options()->mutable_resources())[name] = units;
  }
  if (options.priority != 0) request.mutable_options()->set_priority(options.priority);
  if (options.without_slot) request.mutable_options()->set_without_slot(true);
  if (options.cap.has_value()) {
    TOWLINE_RETURN_IF_ERROR(CheckName("the cap's key", options.cap->key));
    request.mutable_options()->mutable_cap()->set_key(options.cap->key);
    request.mutable_options()->mutable_cap()->set_running(options.cap->running);
  }
  return absl::OkStatus();
}

// Leaves `request.options` out where all is default, since it is costly to build.
void WriteFailurePolicy(const SubmitOptions& options, v1::SubmitRequest& request) {
  if (options.retries != 0) request.mutable_options()->set_retries(options.retries);
  if (options.retry_backoff.has_value()) {
    towline::ToProto(*options.retry_backoff, request.mutable_options()->mutable_retry_backoff());
  }
  if (options.loss_retries.has_value()) {
    request.mutable_options()->set_loss_retries(*options.loss_retries);
  }
  if (options.timeout != absl::InfiniteDuration()) {
    towline::ToProto(options.timeout, request.mutable_options()->mutable_timeout());
  }
  if (options.at_most_once) request.mutable_options()->set_at_most_once(true);
}

absl::Status WriteTaskOptions(const SubmitOptions& options, v1::SubmitRequest& request) {
  TOWLINE_RETURN_IF_ERROR(WritePlacement(options, request));
  WriteFailurePolicy(options, request);
  TOWLINE_RETURN_IF_ERROR(CheckText("the title", options.title, kMaxNameBytes));
  if (!options.title.empty()) request.mutable_options()->set_title(options.title);
  for (const auto& [name, value] : options.secrets) {
    TOWLINE_RETURN_IF_ERROR(CheckName("a secret's name", name));
    (*request.mutable_options()->mutable_secrets())[name] = value;
  }
  if (!options.yield_to.has_value()) return absl::OkStatus();
  TOWLINE_RETURN_IF_ERROR(CheckName("the queue to yield to", options.yield_to->queue));
  v1::YieldTo& yield_to = *request.mutable_options()->mutable_yield_to();
  yield_to.set_queue(options.yield_to->queue);
  yield_to.set_deterministic(options.yield_to->deterministic);
  return absl::OkStatus();
}

absl::Status WritePins(const std::vector<WorkerRef>& workers, v1::SubmitRequest& request) {
  TOWLINE_RETURN_IF_ERROR(
      CheckLimit("a broadcast", workers.size(), kMaxBroadcastWorkers, "workers"));
  for (const WorkerRef& worker : workers) {
    TOWLINE_RETURN_IF_ERROR(CheckName("the worker's name", worker.name));
    v1::WorkerRef& pin = *request.add_workers();
    pin.set_name(worker.name);
    pin.set_incarnation(worker.incarnation);
  }
  return absl::OkStatus();
}

absl::Status WriteGroupOptions(const Backend& backend, const GroupRef& group,
                               const SubmitOptions& options, v1::GroupOptions& out) {
  out.set_durable(options.durable.value_or(backend.options.durable));
  if (!options.note.empty()) {
    TOWLINE_RETURN_IF_ERROR(CheckLimit("the note", options.note.size(), kMaxNoteBytes, "bytes"));
    out.set_note(options.note);
  }
  if (group.kind() == GroupRef::Kind::kAnonymous) {
    if (!options.keys.empty() || options.first_index || options.seal || options.keep) {
      return absl::InvalidArgumentError("keys, first_index, seal and keep need a named group");
    }
    towline::ToProto(std::min(kAnonymousKeep + backend.options.patience, kLongestAnonymousKeep),
                     out.mutable_keep());
    return absl::OkStatus();
  }
  if (options.keep.has_value()) towline::ToProto(*options.keep, out.mutable_keep());
  if (group.kind() != GroupRef::Kind::kName) return absl::OkStatus();
  return CheckName("the group's name", group.name());
}

// Maps are written in order, so that equal options give equal bytes.
std::string EncodeCanonically(const v1::SubmitRequest& request) {
  std::string bytes(request.ByteSizeLong(), '\0');
  google::protobuf::io::ArrayOutputStream array(bytes.data(), static_cast<int>(bytes.size()));
  {
    google::protobuf::io::CodedOutputStream stream(&array);
    stream.SetSerializationDeterministic(true);
    request.SerializeWithCachedSizes(&stream);
  }
  return bytes;
}

}  // namespace

absl::StatusOr<Recipe> MakeRecipe(Backend& backend, const GroupRef& group,
                                  absl::string_view handler, const SubmitOptions& options,
                                  Handover handover, bool for_futures) {
  v1::SubmitRequest request;
  TOWLINE_RETURN_IF_ERROR(CheckText("the handler's name", handler, kMaxNameBytes));
  request.set_handler(std::string(handler));
  TOWLINE_RETURN_IF_ERROR(
      WriteGroupOptions(backend, group, options, *request.mutable_group_options()));
  TOWLINE_RETURN_IF_ERROR(WriteTaskOptions(options, request));
  TOWLINE_RETURN_IF_ERROR(WritePins(options.workers, request));
  request.set_match_keys_only(options.match_keys_only);
  request.set_match_secrets(options.match_secrets);

  TOWLINE_RETURN_IF_ERROR(
      CheckLimit("dependencies", options.dependencies.size(), kMaxDependencies, "tasks"));
  Recipe recipe = {.durable = request.group_options().durable(),
                   .handover = handover,
                   .pinned = !options.workers.empty(),
                   .hold = for_futures && group.kind() == GroupRef::Kind::kAnonymous};
  request.set_hold(recipe.hold);
  if (options.shared.has_value()) {
    // By its digest a worker knows that it has the packet already.
    OffloadOptions offload = OffloadOfInputs(group, recipe.durable);
    offload.max_bytes = kMaxSharedBytes;
    offload.naming = Naming::kByDigest;
    TOWLINE_ASSIGN_OR_RETURN(
        recipe.shared_blob,
        CopyPacket(backend, *options.shared, offload, options.deadline, *request.mutable_shared()));
  }
  recipe.header = EncodeCanonically(request);
  return recipe;
}

absl::Status AwaitDependencies(const SubmitOptions& options, Recipe& recipe) {
  if (options.dependencies.empty()) return absl::OkStatus();
  v1::SubmitRequest request;
  for (const Dependency& dependency : options.dependencies) {
    TOWLINE_ASSIGN_OR_RETURN(*request.add_dependencies(), dependency.Resolve(options.deadline));
    if (dependency.slot().promises != nullptr) recipe.dependencies.push_back(dependency.slot());
  }
  recipe.header += EncodeCanonically(request);  // Encodings that follow each other merge.
  return absl::OkStatus();
}

OffloadOptions OffloadOfInputs(const GroupRef& group, bool durable, size_t count) {
  // Another process may repeat the tasks of any other group, and must come to the same form.
  const bool anonymous = group.kind() == GroupRef::Kind::kAnonymous;
  return {.max_bytes = std::min(kMaxPacketBytes, kMaxRequestBytes / 2 / std::max<size_t>(count, 1)),
          .may_stand_in = anonymous,
          .durable = durable,
          .naming = anonymous ? Naming::kQuickest : Naming::kByDigest};
}

absl::Status CheckPacket(const Packet& packet) {
  TOWLINE_RETURN_IF_ERROR(CheckText("a packet's type", packet.type(), kMaxNameBytes));
  size_t metadata_bytes = 0;
  for (const auto& [key, value] : packet.metadata()) {
    if (!IsUtf8(key) || !IsUtf8(value)) {
      return absl::InvalidArgumentError("a packet's metadata is not valid UTF-8");
    }
    metadata_bytes += key.size() + value.size();
  }
  TOWLINE_RETURN_IF_ERROR(
      CheckLimit("a packet's metadata", metadata_bytes, kMaxMetadataBytes, "bytes"));
  if (packet.has_blob() && !packet.data().empty()) {
    return absl::InvalidArgumentError("a packet has both data and a blob");
  }
  return absl::OkStatus();
}

absl::Status PreparePacket(Backend& backend, Input& input, const OffloadOptions& offload,
                           absl::Time deadline) {
  const TransferOptions options = {.deadline = deadline};
  BlobLease lease;
  if (const BlobView* const view = input.view()) {
    TOWLINE_ASSIGN_OR_RETURN(lease, backend.blobs.Offload(view->data(), offload, options));
  } else {
    TOWLINE_RETURN_IF_ERROR(CheckPacket(input.packet()));
    TOWLINE_ASSIGN_OR_RETURN(lease, backend.blobs.Offload(input.packet(), offload, options));
  }
  if (lease) input.SetBlob(std::move(lease));
  return absl::OkStatus();
}

absl::StatusOr<BlobLease> CopyPacket(Backend& backend, const Packet& packet,
                                     const OffloadOptions& offload, absl::Time deadline,
                                     Packet& out) {
  TOWLINE_RETURN_IF_ERROR(CheckPacket(packet));
  TOWLINE_ASSIGN_OR_RETURN(BlobLease lease,
                           backend.blobs.Offload(packet, offload, {.deadline = deadline}));
  if (lease) {
    out = lease.InPlaceOf(packet);
  } else {
    out = packet;
  }
  return lease;
}

absl::StatusOr<BlobLease> WriteCorrections(Backend& backend, const RetryOptions& options,
                                           v1::RetryRequest& out) {
  if (options.options.has_value()) {
    v1::SubmitRequest request;
    TOWLINE_RETURN_IF_ERROR(WriteTaskOptions(*options.options, request));
    *out.mutable_options() = request.options();
  }
  out.set_even_if_succeeded(options.even_if_succeeded);
  if (options.note.has_value()) {
    TOWLINE_RETURN_IF_ERROR(CheckLimit("the note", options.note->size(), kMaxNoteBytes, "bytes"));
    out.set_note(*options.note);
  }
  if (!options.shared.has_value()) return BlobLease();
  return CopyPacket(backend, *options.shared,
                    {.max_bytes = kMaxSharedBytes, .naming = Naming::kByDigest}, options.deadline,
                    *out.mutable_shared());
}

absl::Status PrepareInput(Backend& backend, Input& input, const std::string* key,
                          const OffloadOptions& offload, absl::Time deadline) {
  if (key != nullptr)
    TOWLINE_RETURN_IF_ERROR(CheckLimit("a key", key->size(), kMaxKeyBytes, "bytes"));
  if (input.is_plain() && input.plain_bytes().size() < kLargeValueBytes) return absl::OkStatus();
  return PreparePacket(backend, input, offload, deadline);
}

absl::Status CheckLimit(absl::string_view what, size_t size, size_t limit, absl::string_view unit) {
  if (size <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(what, ": ", size, " ", unit, " is over the limit of ", limit));
}

absl::Status CheckName(absl::string_view what, absl::string_view name) {
  if (name.empty()) return absl::InvalidArgumentError(absl::StrCat(what, " is empty"));
  return CheckText(what, name, kMaxNameBytes);
}

absl::Status WriteGroup(const GroupRef& group, v1::GroupRef& out) {
  switch (group.kind()) {
    case GroupRef::Kind::kName:
      TOWLINE_RETURN_IF_ERROR(CheckName("the group's name", group.name()));
      out.set_name(group.name());
      return absl::OkStatus();
    case GroupRef::Kind::kId:
      out.set_id(group.id());
      return absl::OkStatus();
    case GroupRef::Kind::kChildren:
      out.mutable_parent()->set_group_id(group.id());
      out.mutable_parent()->set_index(group.parent_index());
      return absl::OkStatus();
    case GroupRef::Kind::kAnonymous:
      break;
  }
  return absl::InvalidArgumentError(
      "the tasks of an anonymous group are reached only through their futures; name the group");
}

absl::Status WriteIndices(const std::vector<uint64_t>& indices,
                          google::protobuf::RepeatedField<uint64_t>& out) {
  TOWLINE_RETURN_IF_ERROR(CheckLimit("indices", indices.size(), kMaxTasksPerCall, "tasks"));
  out.Add(indices.begin(), indices.end());
  return absl::OkStatus();
}

v1::Order ToProto(Order order) {
  return order == Order::kIndex ? v1::ORDER_INDEX : v1::ORDER_COMPLETION;
}

}  // namespace towline::client_internal
