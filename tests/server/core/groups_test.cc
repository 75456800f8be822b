// Looking into a group and correcting it.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class Groups : public CoreRig {
 protected:
  // `fields` are further ones of the request, on the group "g".
  absl::StatusOr<v1::Reply> Ask(const std::string& call, const std::string& fields = "") {
    return Call(call + " { group { name: 'g' } " + fields + " }");
  }

  // Fails all that a new worker gets, and returns each task's shared packet and input.
  std::vector<std::string> FailAll(const std::string& hello = "") {
    FakeWorker& worker = Join(hello);
    std::vector<std::string> seen;
    for (; !worker.held.empty(); Fail(worker)) {
      const Held& held = worker.held.front();
      seen.push_back(held.batch.shared().data() + "/" + held.task.input().data());
    }
    Disconnect(worker);
    return seen;
  }
};

TEST_F(Groups, ACorrectionLastsAndReplacesOnlyWhatItNames) {
  options_.cache_bytes = 0;
  Restart();
  const size_t rows = store_.rows.size();
  Submit("g", 3, "shared { data: 'old' } group_options { note: 'first' }");
  FailAll();
  EXPECT_OK(Ask("retry",
                "indices: [2, 0, 2] inputs { data: 'two' } inputs { data: 'zero' } "
                "inputs { data: 'ignored' }"));
  EXPECT_THAT(FailAll(), ElementsAre("old/zero", "old/two"));
  EXPECT_EQ(Info("g").note(), "first");
  EXPECT_OK(Ask("retry", "indices: [0, 1] shared { data: 'new' } note: 'second'"));
  EXPECT_OK(Ask("retry"));
  Restart();
  EXPECT_THAT(FailAll(), ElementsAre("new/zero", "new/g1", "old/two"));
  EXPECT_EQ(Info("g").note(), "second");
  EXPECT_EQ(Ask("get_tasks", "indices: 0 with_input: true")->get_tasks().tasks(0).input().data(),
            "zero");
  EXPECT_OK(Ask("release"));
  Advance(absl::Hours(24 * 9));
  EXPECT_EQ(store_.rows.size(), rows);
}

TEST_F(Groups, CorrectedOptionsMoveATaskThatWasStillQueued) {
  Submit("g", 4);
  EXPECT_OK(Ask("cancel", "indices: [1, 2]"));
  EXPECT_OK(Ask("retry", "indices: 1 options { required_labels { key: 'gpu' value: 'yes' } }"));
  EXPECT_OK(Ask("retry", "indices: 2 options { priority: -1 }"));
  EXPECT_THAT(FailAll(), ElementsAre("/g0", "/g3", "/g2"));
  EXPECT_TRUE(Info("g").stalled());
  EXPECT_THAT(FailAll("labels { key: 'gpu' value: 'yes' }"), ElementsAre("/g1"));
}

TEST_F(Groups, ARefusedCorrectionRevivesNothing) {
  Submit("g", 1, "workers { name: 'gone' incarnation: 1 }");
  EXPECT_THAT(Ask("retry", "shared {}"), FailsWith(kFailedPrecondition, "cannot be corrected"));
  EXPECT_THAT(Ask("retry", "inputs {}"), FailsWith(kInvalidArgument, "1 `inputs` for 0"));
  EXPECT_EQ(Finished("g").at(0).generation(), 0);
}

TEST_F(Groups, ARevivedSuccessLeavesNoOutdatedResult) {
  Submit("g", 3);
  FakeWorker& worker = Join("slots: 3");
  Succeed(worker, 3);  // The results lie side by side, and can be packed.
  EXPECT_EQ(Ask("retry", "indices: 1")->retry().retried(), 0);
  EXPECT_OK(Ask("retry", "indices: 1 inputs { data: 'new' } even_if_succeeded: true"));
  Succeed(worker);
  Restart();
  for (const std::string order : {"ORDER_INDEX", "ORDER_COMPLETION"}) {
    const uint64_t wait = Send(
        absl::StrCat("wait_all { group { name: 'g' } accept_packed: true order: ", order, "}"));
    std::string outputs;
    for (const v1::Result& result : ResultsOf(wait)) outputs += result.output().data();
    EXPECT_EQ(outputs, order == "ORDER_INDEX" ? "g0newg2" : "g0g2new");
  }
  EXPECT_EQ(Info("g").counts().succeeded(), 3);
}

TEST_F(Groups, ASuccessStaysWhileAnotherTaskNeedsItsOutput) {
  const uint64_t group = Submit("g", 1);
  Succeed(Join());
  Submit("later", 1, absl::StrCat("handler: 'absent' dependencies { group_id: ", group, " }"));
  const std::string again = "indices: 0 even_if_succeeded: true";
  EXPECT_THAT(Ask("retry", again), FailsWith(kFailedPrecondition, "depend on it"));
  EXPECT_OK(Call("cancel { group { name: 'later' } }"));
  EXPECT_EQ(Ask("retry", again)->retry().retried(), 1);
  EXPECT_THAT(Ask("retry", "even_if_succeeded: true"), FailsWith(kInvalidArgument, "`indices`"));
}

TEST_F(Groups, AKeyCanDecideAlone) {
  Submit("g", 1, "keys: 'k'");
  const std::string changed = "handler: 'work' keys: 'k' inputs { data: 'changed' } ";
  EXPECT_THAT(Ask("submit", changed), FailsWith(kAlreadyExists, "the key `k`"));
  EXPECT_THAT(Ask("submit", changed + "match_keys_only: true")->submit().indices(), ElementsAre(0));
}

TEST_F(Groups, GetTasksTellsStatesByIndexOrKeyOrThoseThatRun) {
  Submit("g", 3, "keys: ['a', 'b', 'c']");
  Succeed(Join("name: 'w'"));
  std::vector<v1::TaskState> states;
  const v1::Reply reply = Ask("get_tasks", "keys: ['c', 'b', 'a', 'other']").value();
  for (const v1::TaskInfo& task : reply.get_tasks().tasks()) states.push_back(task.state());
  EXPECT_THAT(states, ElementsAre(v1::TASK_STATE_WAITING, v1::TASK_STATE_RUNNING,
                                  v1::TASK_STATE_SUCCEEDED, v1::TASK_STATE_UNSPECIFIED));
  const v1::GetTasksResponse running = Ask("get_tasks", "with_input: true")->get_tasks();
  ASSERT_THAT(running.tasks(), SizeIs(1));
  EXPECT_EQ(running.tasks(0).worker() + running.tasks(0).input().data(), "wg1");
}

TEST_F(Groups, CancelCanSpareWhatMayHaveStarted) {
  Submit("g", 3, "options { retries: 1 }");
  FakeWorker& worker = Join();
  Fail(worker);
  EXPECT_EQ(Ask("cancel", "only_unstarted: true")->cancel().cancelled(), 1);
  EXPECT_EQ(Finished("g").at(0).index(), 2);
}

TEST_F(Groups, AfterARestartCancelSparesAllUntilTheWorkersAreBack) {
  const std::string hello =
      "name: 'a' incarnation: 7 capabilities { adoption_grace { seconds: 9 } }";
  const uint64_t group = Submit("g", 3);
  const uint64_t attempt = Join(hello).held.at(0).task.attempt_id();
  Restart();
  EXPECT_EQ(Ask("cancel", "only_unstarted: true")->cancel().cancelled(), 0);
  Join(absl::StrCat(hello, " claims { attempt_id: ", attempt, " group_id: ", group, " }"));
  EXPECT_EQ(Ask("cancel", "only_unstarted: true")->cancel().cancelled(), 2);
  EXPECT_EQ(Info("g").counts().running(), 1);
}

TEST_F(Groups, TasksAreCountedByTitle) {
  Submit("g", 3, "options { title: 'fit' }");
  Submit("g", 1);
  Submit("g", 2, "options { title: 'plot' }");
  FakeWorker& worker = Join();
  Succeed(worker);
  Fail(worker);
  const auto titles = Info("g").titles();
  ASSERT_EQ(titles.size(), 2);
  EXPECT_EQ(titles.at("fit").ShortDebugString(), "total: 3 running: 1 succeeded: 1 failed: 1");
  EXPECT_EQ(titles.at("plot").ShortDebugString(), "total: 2 waiting: 2");
  const v1::TaskInfo task = Ask("get_tasks", "indices: 4")->get_tasks().tasks(0);
  EXPECT_EQ(task.title() + " " + task.handler(), "plot work");
}

TEST_F(Groups, OnlyATaskOnAWorkerCountsAsHeld) {
  v1::TaskRef task;
  task.set_group_id(Submit("g", 1));
  EXPECT_FALSE(core_->IsHeld(kClient, task, "work"));
  Join("name: 'a' incarnation: 7 capabilities { adoption_grace { seconds: 9 } }");
  EXPECT_TRUE(core_->IsHeld(kClient, task, "work"));
  EXPECT_FALSE(core_->IsHeld(kClient, task, "other"));
  Restart();
  EXPECT_TRUE(core_->IsHeld(kClient, task, "work"));
  core_->OpenSession(99, "elsewhere", /*acknowledges=*/true);
  EXPECT_FALSE(core_->IsHeld(99, task, "work"));
  Advance(absl::Seconds(9));
  EXPECT_FALSE(core_->IsHeld(kClient, task, "work"));
}

TEST_F(Groups, AGroupIsStalledOnlyWhileNothingCanHappenByItself) {
  const uint64_t first = Submit("first", 1);
  Submit("g", 1, absl::StrCat("dependencies { group_id: ", first, " }"));
  EXPECT_TRUE(Info("first").stalled() && Info("g").stalled());
  FakeWorker& worker = Join();
  EXPECT_FALSE(Info("first").stalled());
  StallStore();
  Succeed(worker);
  EXPECT_FALSE(Info("g").stalled());
}

TEST_F(Groups, TheirTopicsGoWithThem) {
  const auto publish = [this](uint64_t group) {
    return Call(absl::StrCat("publish { topic: 'towline.group.", group, ".log' events {} }"));
  };
  const auto topics = [this] { return Call("list_topics {}")->list_topics().topics(); };
  const uint64_t group = Submit("g", 1);
  EXPECT_OK(publish(group));
  EXPECT_OK(publish(Submit("volatile", 1, "group_options { durable: false }")));
  Restart();
  Advance(absl::Hours(24 * 30));
  ASSERT_THAT(topics(), SizeIs(1));
  EXPECT_EQ(topics()[0].next_number() - topics()[0].first_number(), 1);
  EXPECT_OK(Ask("release"));
  EXPECT_THAT(topics(), IsEmpty());
  EXPECT_THAT(publish(group), FailsWith(kNotFound, "group"));
  EXPECT_THAT(Call("publish { topic: 'towline.group.finished' }"),
              FailsWith(kInvalidArgument, "reserved"));
}

}  // namespace
}  // namespace towline::testing
