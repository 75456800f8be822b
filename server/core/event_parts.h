#ifndef TOWLINE_SERVER_CORE_EVENT_PARTS_H_
#define TOWLINE_SERVER_CORE_EVENT_PARTS_H_

#include <string>
#include <utility>

#include "server/core/context.h"
#include "server/core/notices.h"
#include "server/core/open_call.h"
#include "server/core/publishers.h"
#include "server/core/task_tables.h"
#include "server/core/teams.h"
#include "server/core/topic_table.h"
#include "server/core/topics.h"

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
  Topics topics;
  Teams teams;
};

}  // namespace towline::core

#endif  // TOWLINE_SERVER_CORE_EVENT_PARTS_H_
