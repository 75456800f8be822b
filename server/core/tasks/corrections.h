#ifndef TOWLINE_SERVER_CORE_TASKS_CORRECTIONS_H_
#define TOWLINE_SERVER_CORE_TASKS_CORRECTIONS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "server/core/base/context.h"
#include "server/core/base/submit_inputs.h"
#include "server/core/tasks/group.h"
#include "server/core/tasks/task_tables.h"
#include "towline/v1/coordinator.pb.h"

namespace towline::core {

// Keeps the new content that tasks get as they are revived. Chunks are never rewritten: a
// correction is a row of its own, which lasts until later ones have replaced it.
class Corrections {
 public:
  // A task to revive, and its place in Content::inputs, if that has any.
  struct Target {
    TaskHandle task;
    int place;
  };

  // From a valid request. What is null or empty stays as it is.
  struct Content {
    const SubmitInputs& inputs;
    const v1::Packet* shared = nullptr;
    const v1::TaskOptions* options = nullptr;
    const google::protobuf::RepeatedPtrField<v1::BlobRef>* blobs = nullptr;  // Must be present.
  };

  Corrections(Context& context, TaskTables& tasks) : context_(context), tasks_(tasks) {}

  // A hash of all that the request corrects.
  static uint64_t Hash(const v1::RetryRequest& request);

  // Makes the corrections, or refuses them and changes nothing.
  absl::Status Correct(Group& group, const std::vector<Target>& targets, const Content& content);

  // Takes a new or recovered row into its group. False means that it does not fit the others.
  bool Add(Group& group, RowId row, const records::Revision& record);

 private:
  absl::Status Check(const std::vector<Target>& targets, const Content& content,
                     const Secrets& added) const;
  void Store(Group& group, const Content& content, records::Record& record, PageBuilder& builder);
  void Apply(const TaskHandle& task, RowId row, const records::Revision& record, size_t place,
             Correction& correction);

  Context& context_;
  TaskTables& tasks_;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_TASKS_CORRECTIONS_H_
