#ifndef TOWLINE_SERVER_CORE_EVENTS_EVENT_PARTS_H_
#define TOWLINE_SERVER_CORE_EVENTS_EVENT_PARTS_H_

#include <string>
#include <utility>

#include "server/core/base/context.h"
#include "server/core/base/notices.h"
#include "server/core/base/open_call.h"
#include "server/core/events/publishers.h"
#include "server/core/events/teams.h"
#include "server/core/events/topic_table.h"
#include "server/core/events/topic_writer.h"
#include "server/core/tasks/task_tables.h"

namespace towline::core {

// Topics and teams. Each part uses only those above it.
struct EventParts {
  EventParts(Context& context, GroupTable& groups, Wakeups& wakeups)
      : table(context, wakeups),
        publishers(context),
        topics(context, groups, table, publishers),
        teams(context, wakeups, topics) {}

  // Does one kind of outstanding work, and returns whether there was any. Rows are written last, so
  // that each has all changes.
  bool Step(TaskNews& news, Notices& notices) {
    const auto delete_topics = [this](const std::pair<std::string, GroupId>& group) {
      topics.DeleteOfGroup(group.first, group.second);
    };
    return WorkOff(news.released, delete_topics) ||
           WorkOff(notices, [this](const Notice& notice) { topics.Publish(notice); }) ||
           topics.Write() || teams.Write();
  }

  TopicTable table;
  Publishers publishers;
  TopicWriter topics;
  Teams teams;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENTS_EVENT_PARTS_H_
