#include "server/core/clients/intake.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/blob_name.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/time.h"
#include "server/core/validate/validate.h"

namespace towline::core {
namespace {

constexpr absl::Duration kKeepAnonymous = absl::Minutes(10);

bool NeedsBlobs(const v1::Packet& packet) {
  return packet.has_blob() && !packet.blob().stands_in();
}

// Each chunk has its own copy of what the tasks of a call have in common.
absl::Status CheckCopies(absl::string_view what, const v1::SubmitRequest& request, size_t chunks) {
  const size_t bytes =
      chunks * (request.shared().ByteSizeLong() + request.dependencies_size() * sizeof(TaskKey) +
                request.blobs_size() * kBlobNameBytes);
  if (bytes <= kMaxUncommittedBytes) return absl::OkStatus();
  return OverLimit(what, bytes, kMaxUncommittedBytes,
                   "bytes of shared packet and dependencies for all its tasks together");
}

absl::Status CheckFirstIndex(const v1::SubmitRequest& request, const records::Group& group) {
  if (!request.has_first_index() || request.first_index() >= group.first_index()) {
    return absl::OkStatus();
  }
  const absl::Status expired = ExpiredError(
      absl::StrCat("task ", request.first_index(), " of group `", group.ref().name(), "`"),
      group.predecessor_expire_micros());
  return absl::OutOfRangeError(absl::StrCat(expired.message(), "; go on from `first_index` ",
                                            group.first_index(),
                                            ", or release the group to begin at 0"));
}

}  // namespace

absl::StatusOr<Group*> Intake::Submit(const std::string& name_space,
                                      const v1::SubmitRequest& request,
                                      v1::SubmitResponse& response) {
  SubmitPlan plan(request);
  const RequestLog::Request call{name_space, request.request_id(), plan.content_hash};
  TOWLINE_ASSIGN_OR_RETURN(const RequestLog::Entry* earlier, requests_.Find(call));

  v1::GroupRef ref = request.group();
  if (earlier != nullptr) ref.set_id(earlier->group);
  const absl::StatusOr<Group*> found = tasks_.groups.Resolve(name_space, ref);
  if (!found.ok() && ref.has_id()) return found.status();
  Group* group = found.value_or(nullptr);
  if (group != nullptr && request.match_secrets() &&
      !tasks_.secrets.GroupHas(*group, request.options().secrets())) {
    return absl::AlreadyExistsError(absl::StrCat(group->Describe(), " has other secrets"));
  }
  bool durable = group == nullptr || group->durable;
  records::Group planned;
  if (group == nullptr) {
    TOWLINE_ASSIGN_OR_RETURN(planned, PlanGroup(name_space, request, durable));
  }
  TOWLINE_RETURN_IF_ERROR(CheckFirstIndex(request, group == nullptr ? planned : group->record));

  const uint64_t size = group == nullptr ? planned.first_index() : group->size;
  if (earlier != nullptr && plan.keys.empty()) {
    response.set_first_index(earlier->answer);
  } else {
    TOWLINE_RETURN_IF_ERROR(plan.keys.empty() ? plan.MatchIndices(group, size, response)
                                              : plan.MatchKeys(group, size, response));
  }
  if (!plan.new_inputs.empty()) {
    if (earlier != nullptr) return absl::OutOfRangeError("the group has forgotten these keys");
    if (group != nullptr && group->record.sealed()) {
      return absl::FailedPreconditionError(absl::StrCat(group->Describe(), " is sealed"));
    }
    TOWLINE_RETURN_IF_ERROR(CheckNewTasks(name_space, plan));
    TOWLINE_RETURN_IF_ERROR(CheckEdges(name_space, plan, group, size));
    TOWLINE_RETURN_IF_ERROR(FindWorkers(name_space, plan));
  }

  TOWLINE_RETURN_IF_ERROR(CheckQueue(name_space, plan, durable));
  // The last that can refuse. New tasks that depend on these must not see their old failures.
  if (!plan.revived.empty()) TOWLINE_RETURN_IF_ERROR(Revive(*group, plan));

  if (group == nullptr) {
    group = &tasks_.groups.Add(context_.journal.NewId(), std::move(planned));
    group->durable = durable;
    tasks_.secrets.GiveToGroup(*group, request.options().secrets());
    scheduler_.AddGroup(*group);
    lifecycle_.Save(*group);
  }
  AddChunks(*group, plan);
  if (request.seal() && !group->record.sealed()) {
    group->record.set_sealed(true);
    lifecycle_.Save(*group);
    lifecycle_.RaiseBarrier(*group);
  }
  if (earlier == nullptr) requests_.Add(call, *group, response.first_index());
  response.set_group_id(group->id);
  return group;
}

absl::StatusOr<records::Group> Intake::PlanGroup(const std::string& name_space,
                                                 const v1::SubmitRequest& request, bool& durable) {
  if (tasks_.groups.size() >= context_.options.max_groups) {
    return absl::ResourceExhaustedError(absl::StrCat("the coordinator has its limit of ",
                                                     context_.options.max_groups,
                                                     " groups (--max-groups); release some"));
  }
  const v1::GroupOptions& options = request.group_options();
  records::Group record;
  record.set_name_space(name_space);
  *record.mutable_ref() = request.group();
  record.mutable_ref()->DiscardUnknownFields();
  record.set_create_micros(absl::ToUnixMicros(context_.now));
  record.set_note(options.note());
  if (!request.group().has_parent()) {
    const absl::Duration keep =
        request.group().has_name() ? context_.options.default_keep : kKeepAnonymous;
    record.set_keep_micros(
        absl::ToInt64Microseconds(options.has_keep() ? FromProto(options.keep()) : keep));
    record.set_keep_was_asked(options.has_keep());
    if (const auto* expired = tasks_.expired_names.Find(name_space, request.group())) {
      record.set_first_index(expired->end_index());
      record.set_predecessor_expire_micros(expired->expire_micros());
    }
    durable = !options.has_durable() || options.durable();
    return record;
  }

  const TaskHandle parent = tasks_.groups.Find(name_space, TaskKey::Of(request.group().parent()));
  if (!parent || parent->finished()) {
    return absl::NotFoundError("the parent task has ended, or never existed");
  }
  const records::Group& above = parent.group->record;
  if (above.depth() >= kMaxNestingDepth) {
    return OverLimit("the nesting of tasks", above.depth() + 1, kMaxNestingDepth, "levels");
  }
  record.set_root_id(parent.group->root_id());
  record.set_depth(above.depth() + 1);
  record.set_base_priority(parent.priority());
  durable = parent.group->durable;
  return record;
}

absl::Status Intake::CheckNewTasks(const std::string& name_space, const SubmitPlan& plan) {
  if (tasks_.kept_tasks + plan.new_inputs.size() > context_.options.max_tasks) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the coordinator would keep more than its limit of ",
                     context_.options.max_tasks, " tasks (--max-tasks); release some groups"));
  }
  for (const v1::TaskRef& dependency : plan.request.dependencies()) {
    TOWLINE_RETURN_IF_ERROR(dependencies_.Check(name_space, dependency));
  }
  for (const int i : plan.new_inputs) {
    TOWLINE_RETURN_IF_ERROR(context_.blobs.CheckPresent(plan.inputs.packet(i)));
  }
  return CheckRoomAndBlobs(plan.request);
}

absl::Status Intake::CheckRoomAndBlobs(const v1::SubmitRequest& request) const {
  TOWLINE_RETURN_IF_ERROR(CheckUncommitted(context_.journal.pending_bytes()));
  for (const v1::BlobRef& blob : request.blobs()) {
    // One that is leased but lost fails only the tasks that read it, and may be mended by then.
    if (context_.blobs.IsUsed(blob.sha256())) continue;
    TOWLINE_RETURN_IF_ERROR(context_.blobs.CheckPresent(blob));
  }
  return context_.blobs.CheckPresent(request.shared());
}

// `group` is null if it is yet to be made. Its next task has the index `size`.
absl::Status Intake::CheckEdges(const std::string& name_space, const SubmitPlan& plan,
                                const Group* group, uint64_t size) {
  if (plan.edges.empty()) return absl::OkStatus();
  size_t chunks = 0;
  for (auto input = plan.new_inputs.begin(); input != plan.new_inputs.end();
       input = plan.EndOfAlike(input), ++chunks) {
    const uint64_t own_index = size + (input - plan.new_inputs.begin());
    for (const uint64_t index : plan.edges[*input]) {
      if (index >= own_index) {
        return absl::InvalidArgumentError(absl::StrCat("`edges` has task ", own_index,
                                                       " depend on task ", index,
                                                       ", which is not an earlier one"));
      }
      if (index >= size) continue;
      v1::TaskRef dependency;
      TaskKey{group == nullptr ? 0 : group->id, index}.CopyTo(dependency);
      TOWLINE_RETURN_IF_ERROR(dependencies_.Check(name_space, dependency));
    }
  }
  return CheckCopies("the graph", plan.request, chunks);
}

absl::Status Intake::FindWorkers(const std::string& name_space, SubmitPlan& plan) const {
  const v1::SubmitRequest& request = plan.request;
  if (request.workers().empty()) return absl::OkStatus();
  TOWLINE_RETURN_IF_ERROR(CheckCopies("the broadcast", request, request.workers_size()));
  for (const v1::WorkerRef& wanted : request.workers()) {
    v1::WorkerRef& pin = plan.pins.emplace_back();
    pin.set_name(wanted.name());
    pin.set_incarnation(wanted.incarnation());
    if (wanted.has_host()) {
      TaskKey::Of(wanted.host()).CopyTo(*pin.mutable_host());
      continue;
    }
    const Worker* worker = workers_.Find(name_space, pin.name());
    if (worker != nullptr && (pin.incarnation() == 0 || pin.incarnation() == worker->incarnation)) {
      pin = worker->ref();
    } else if (pin.incarnation() == 0) {
      return absl::NotFoundError(absl::StrCat("there is no worker `", pin.name(), "`"));
    }
  }
  return absl::OkStatus();
}

absl::Status Intake::CheckQueue(const std::string& name_space, const SubmitPlan& plan,
                                bool durable) const {
  const v1::TaskOptions& options = plan.request.options();
  if (plan.new_inputs.empty() || !options.has_yield_to()) return absl::OkStatus();
  TOWLINE_ASSIGN_OR_RETURN(const Queue* queue,
                           queues_.Resolve(name_space, options.yield_to().queue()));
  // A restart would lose the tasks, and leave the queue's consumers waiting for their end.
  if (queue->durable() && !durable) {
    return absl::FailedPreconditionError(absl::StrCat(
        queue->Describe(), " is durable, so the group of its generators must be durable too"));
  }
  return absl::OkStatus();
}

absl::Status Intake::Revive(Group& group, const SubmitPlan& plan) {
  const v1::SubmitRequest& request = plan.request;
  TOWLINE_RETURN_IF_ERROR(CheckRoomAndBlobs(request));
  // To a handler, an empty shared packet is none.
  const bool sets_shared =
      request.has_shared() || std::ranges::any_of(plan.revived, [](const auto& target) {
        return target.task.shared().has_value();
      });
  return retries_.Revive(group, plan.revived,
                         {.inputs = plan.inputs,
                          .shared = sets_shared ? &request.shared() : nullptr,
                          .options = &request.options(),
                          .blobs = &request.blobs()});
}

void Intake::AddChunks(Group& group, const SubmitPlan& plan) {
  const v1::SubmitRequest& request = plan.request;
  size_t repeated_bytes = 0;
  for (auto input = plan.new_inputs.begin(), end = input; input != plan.new_inputs.end();) {
    if (input == end) {
      // One task that is held keeps the results of its whole chunk, but for their blobs.
      constexpr ptrdiff_t kMostHeldTogether = 256;
      const bool cuts = request.hold() && repeated_bytes <= kMaxRequestBytes;
      end = plan.EndOfAlike(input, cuts ? kMostHeldTogether : PTRDIFF_MAX);
    }
    records::Record record;
    records::Chunk& stored = *record.mutable_chunk();
    stored.set_first_index(group.size);
    stored.set_handler(request.handler());
    if (request.has_options()) {
      *stored.mutable_options() = OptionsToStore(request.options());
      stored.set_secrets_row(tasks_.secrets.Put(group, request.options().secrets()));
    }
    if (request.options().has_yield_to() && !request.options().yield_to().deterministic()) {
      stored.mutable_options()->set_at_most_once(true);
    }
    if (!plan.pins.empty()) *stored.mutable_pin() = plan.pins[plan.pins.size() > 1 ? *input : 0];
    for (const v1::TaskRef& dependency : request.dependencies()) {
      TaskKey::Of(dependency).CopyTo(*stored.add_dependencies());
    }
    if (!plan.edges.empty()) {
      for (const uint64_t index : plan.edges[*input]) {
        TaskKey{group.id, index}.CopyTo(*stored.add_dependencies());
      }
    }

    PageBuilder builder;
    // A chunk's tasks suit the same workers, and only some workers read blobs. But every chunk
    // repeats the shared packet and the dependencies, so there is a bound on such cuts.
    const auto needs_blobs = [&](int i) {
      return !request.blobs().empty() || NeedsBlobs(request.shared()) ||
             NeedsBlobs(plan.inputs.packet(i));
    };
    const bool blobs = needs_blobs(*input);
    bool any_needs_blobs = blobs;
    if (plan.keys.empty()) {
      const auto packed = static_cast<int>(plan.inputs.AddPackedTo(*input, end - input, builder));
      const auto fingerprints = plan.fingerprints.begin() + *input;
      stored.mutable_fingerprints()->Add(fingerprints, fingerprints + packed);
      input += packed;
    }
    for (; input != end && !builder.full() &&
           (needs_blobs(*input) == blobs || repeated_bytes > kMaxRequestBytes);
         ++input) {
      any_needs_blobs |= needs_blobs(*input);
      NoteBlob(plan.inputs.packet(*input), builder.size(), stored);
      plan.inputs.AddTo(*input, builder);
      stored.add_fingerprints(plan.fingerprints[*input]);
      if (plan.keys.empty()) continue;
      stored.add_key_hashes(absl::Uint128High64(plan.keys[*input]));
      stored.add_key_hashes(absl::Uint128Low64(plan.keys[*input]));
    }
    if (request.has_shared()) {
      NoteBlob(request.shared(), builder.size(), stored);
      builder.AddInput(request.shared());
      stored.set_shared_hash(plan.shared_hash);
    }

    for (const v1::BlobRef& blob : request.blobs()) stored.add_blobs(blob.sha256());
    stored.set_only_stand_ins(!stored.blobs().empty() && !any_needs_blobs);
    repeated_bytes += request.shared().ByteSizeLong() + stored.ByteSizeLong();

    const RowId row = context_.journal.NewId();
    Page page = std::move(builder).Build();
    if (request.hold() && group.anonymous()) {
      stored.set_held(true);
      stored.set_page_bytes(page.bytes()->size());
    }
    if (group.durable)
      group.last_commit = context_.journal.Put(row, group.id, record, page.bytes());
    context_.pages.Add(row, std::move(page),
                       group.durable ? std::optional(group.last_commit) : std::nullopt);
    Chunk& chunk = lifecycle_.AddChunk(group, row, stored);
    tasks_.statistics.OnSubmitted(group, chunk);
    // A task that ran before it was durable could be forgotten, and its index given to another.
    context_.journal.After(group.last_commit, [this, first = TaskKey{group.id, chunk.first_index}] {
      lifecycle_.Admit(first);
    });
    dependencies_.Attach(group, chunk);
  }
}

}  // namespace towline::core
