#include "server/core/tasks/corrections.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "server/core/base/hash.h"

namespace towline::core {
namespace {

// Whether nothing is left of `earlier` in a task that gets `later`.
bool Replaces(const Revision& later, const Revision& earlier) {
  return (later.has_inputs || !earlier.has_inputs) && (later.has_shared || !earlier.has_shared) &&
         (later.has_options || !earlier.has_options) &&
         std::ranges::includes(later.secret_names, earlier.secret_names);
}

}  // namespace

uint64_t Corrections::Hash(const v1::RetryRequest& request) {
  // As in a repeated Submit, options do not count.
  uint64_t hash = request.has_shared() ? core::Hash(request.shared(), 1) : 0;
  for (const v1::Packet& input : request.inputs()) hash = core::Hash(input, hash);
  return request.even_if_succeeded() ? core::Hash(1, hash) : hash;
}

absl::Status Corrections::Correct(Group& group, const std::vector<Target>& targets,
                                  const Content& content) {
  const bool has_common_part = content.shared != nullptr || content.options != nullptr;
  if (targets.empty() || (!has_common_part && content.inputs.size() == 0)) return absl::OkStatus();
  Secrets added;
  if (content.options != nullptr) {
    // Those of a group without a note are only its first task's.
    added = Overlay(group.record.note().empty() ? Secrets() : tasks_.secrets.OfGroup(group),
                    content.options->secrets());
  }
  TOWLINE_RETURN_IF_ERROR(Check(targets, content, added));

  records::Record record;
  PageBuilder builder;
  if (has_common_part) {
    records::Revision& common = *record.mutable_revision();
    for (const Target& target : targets) common.add_indices(target.task.index);
    if (content.options != nullptr) {
      *common.mutable_options() = OptionsToStore(*content.options);
      common.set_secrets_row(tasks_.secrets.Put(group, added));
    }
    if (content.shared != nullptr) {
      common.set_shared_hash(core::Hash(*content.shared, 1));
      NoteBlob(*content.shared, 0, common);
      builder.AddInput(*content.shared);
    }
    Store(group, content, record, builder);
  }
  if (content.inputs.size() == 0) return absl::OkStatus();
  for (const Target& target : targets) {
    records::Revision& inputs = *record.mutable_revision();
    inputs.set_has_inputs(true);
    inputs.add_indices(target.task.index);
    NoteBlob(content.inputs.packet(target.place), builder.size(), inputs);
    content.inputs.AddTo(target.place, builder);
    if (builder.full() || &target == &targets.back()) Store(group, content, record, builder);
  }
  return absl::OkStatus();
}

absl::Status Corrections::Check(const std::vector<Target>& targets, const Content& content,
                                const Secrets& added) const {
  const Spec* checked = nullptr;
  for (const auto& [task, place] : targets) {
    if (content.inputs.size() > 0) {
      TOWLINE_RETURN_IF_ERROR(context_.blobs.CheckPresent(content.inputs.packet(place)));
    }
    const Spec& spec = task.spec();
    if (std::exchange(checked, &spec) == &spec) continue;
    TOWLINE_RETURN_IF_ERROR(CheckSecretsSize(Overlay(spec.options.secrets(), added)));
    if (spec.pinned()) {
      return absl::FailedPreconditionError(
          absl::StrCat("task ", task.index, " of ", task.group->Describe(),
                       " is pinned, and cannot be corrected; submit a new one"));
    }
  }
  if (content.shared == nullptr) return absl::OkStatus();
  return context_.blobs.CheckPresent(*content.shared);
}

// Leaves `record` and `builder` empty.
void Corrections::Store(Group& group, const Content& content, records::Record& record,
                        PageBuilder& builder) {
  // Each row keeps them, since a later Retry may replace only one.
  if (content.blobs != nullptr) {
    for (const v1::BlobRef& blob : *content.blobs) {
      record.mutable_revision()->add_blobs(blob.sha256());
    }
  }
  const RowId row = context_.journal.NewId();
  Page page = std::exchange(builder, {}).Build();
  std::optional<Commit> commit;
  if (group.durable) commit = context_.journal.Put(row, group.id, record, page.bytes());
  group.last_commit = commit.value_or(0);
  if (page.size() > 0) context_.pages.Add(row, std::move(page), commit);
  Add(group, row, record.revision());
  record.Clear();
}

bool Corrections::Add(Group& group, RowId row, const records::Revision& record) {
  Revision& revision = group.revisions[row] = {.has_inputs = record.has_inputs(),
                                               .has_shared = record.has_shared_hash(),
                                               .has_options = record.has_options(),
                                               .secrets_row = record.secrets_row()};
  revision.blobs.AddAll(context_.blobs, record);
  const Secrets& secrets = tasks_.secrets.AddUser(group, record.secrets_row());
  for (const auto& [name, value] : secrets) revision.secret_names.insert(name);
  if (!record.options().title().empty()) group.has_titles = true;
  // Tasks that had one spec get one spec.
  absl::flat_hash_map<std::shared_ptr<Spec>, std::shared_ptr<Spec>> successors;
  const auto size = static_cast<size_t>(record.indices_size());
  for (size_t i = 0; i < size; ++i) {
    const TaskHandle task = group.Find(record.indices(static_cast<int>(i)));
    if (!task) return false;
    Correction& correction =
        group.corrections
            .try_emplace(task.index, Correction{task.chunk->spec, task.input(), task.shared()})
            .first->second;
    Apply(task, row, record, i, correction);

    std::shared_ptr<Spec>& successor = successors[correction.spec];
    if (successor == nullptr) {
      const Spec& before = *correction.spec;
      successor = std::make_shared<Spec>(
          Spec{before.handler, record.has_options() ? record.options() : before.options,
               before.has_blobs || !record.blobs().empty()});
      *successor->options.mutable_secrets() = Overlay(before.options.secrets(), secrets);
    }
    correction.spec = successor;
  }
  return true;
}

// Gives the task the revision's packets, and lets go of what they replace.
void Corrections::Apply(const TaskHandle& task, RowId row, const records::Revision& record,
                        size_t place, Correction& correction) {
  Group& group = *task.group;
  Chunk& chunk = *task.chunk;
  if (record.has_inputs()) {
    const PageEntry old =
        std::exchange(correction.input, {row, static_cast<size_t>(record.indices_size()), place});
    PageBlobs& blobs = old.row == chunk.row ? chunk.blobs : group.revisions.at(old.row).blobs;
    blobs.Remove(context_.blobs, old.offset);
  }
  if (record.has_shared_hash()) {
    const auto old = std::exchange(correction.shared, {{{row, 1, 0}, record.shared_hash()}});
    if (old && old->entry.row == chunk.row && ++chunk.with_other_shared == chunk.tasks.size()) {
      chunk.blobs.Remove(context_.blobs, old->entry.offset);
    }
  }

  Revision& revision = group.revisions.at(row);
  ++revision.users;
  for (const RowId earlier_row : std::exchange(correction.revisions, {row})) {
    Revision& earlier = group.revisions.at(earlier_row);
    if (!Replaces(revision, earlier)) {
      correction.revisions.push_back(earlier_row);
    } else if (--earlier.users == 0) {
      EraseRow(context_, group, earlier_row);
      tasks_.secrets.RemoveUser(group, earlier.secrets_row);
      earlier.blobs.RemoveAll(context_.blobs);
      group.revisions.erase(earlier_row);
    }
  }
}

}  // namespace towline::core
