// The figures behind the metrics, and the dashboard's searches.

#include "server/core/monitor.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

class Monitoring : public CoreRig {
 protected:
  // All 0, and without a name, for a handler that has no figures.
  core::HandlerFigures Figures(const std::string& handler) {
    for (const core::HandlerFigures& figures : core_->monitor().CountTasks()) {
      if (figures.handler == handler) return figures;
    }
    return {};
  }

  void SubmitTo(const std::string& handler) {
    EXPECT_OK(Call(absl::StrCat("submit { group { name: 'many' } handler: '", handler,
                                "' inputs { data: 'x' } }")));
  }
};

TEST_F(Monitoring, ALostWorkersTasksWaitAgain) {
  Submit("g", 5);
  FakeWorker& worker = Join("slots: 2");
  Succeed(worker);
  EXPECT_EQ(Figures("work").running, 2);
  Disconnect(worker);
  const core::HandlerFigures figures = Figures("work");
  EXPECT_EQ(figures.waiting, 4);
  EXPECT_EQ(figures.running, 0);
  EXPECT_EQ(figures.retries[static_cast<size_t>(core::RetryCause::kWorkerLost)], 2);
  EXPECT_EQ(figures.run_time.count(), 1);
  EXPECT_EQ(figures.run_time.sum_nanos, 1e9);
}

TEST_F(Monitoring, ARestingHandlerGivesUpItsPlaceAndIsCountedWhenRevived) {
  Submit("g", 1);
  Fail(Join());
  for (size_t i = 1; i < core::kMaxNamedFigures; ++i) SubmitTo(absl::StrCat("h", i));
  SubmitTo("early");
  EXPECT_EQ(Figures(core::kOtherName).waiting, 1);

  Advance(absl::Minutes(3));
  SubmitTo("late");
  EXPECT_EQ(Figures("late").waiting, 1);
  EXPECT_EQ(Figures("work").handler, "");
  EXPECT_OK(Call("retry { group { name: 'g' } }"));
  EXPECT_EQ(Figures(core::kOtherName).running, 1);
  EXPECT_EQ(Figures("late").running, 0);
}

TEST_F(Monitoring, LookingKeepsNoGroupFromExpiring) {
  const absl::StatusOr<v1::Reply> reply =
      Call("submit { group { token: 't' } handler: 'work' inputs { data: 'x' } }");
  ASSERT_OK(reply);
  const uint64_t id = reply->submit().group_id();
  const std::string name_space = core_->monitor().ListNamespaces().at(0);
  Advance(absl::Minutes(9));
  EXPECT_OK(core_->monitor().ViewGroup(name_space, id, 0, 10));
  Advance(absl::Minutes(2));
  EXPECT_TRUE(absl::IsNotFound(core_->monitor().ViewGroup(name_space, id, 0, 10).status()));
  EXPECT_TRUE(
      core_->monitor().FindGroups({.name_space = name_space, .page_size = 9}).groups.empty());
  EXPECT_EQ(Figures("work").waiting, 0);
}

}  // namespace
}  // namespace towline::testing
