#include <string>

#include "absl/strings/str_cat.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr char kRecovers[] = "recovery { seconds: 60 } ";
constexpr char kTimeout[] = "timeout { seconds: 1 }";

// A team of two. Nodes are known by their incarnations.
class Teams : public CoreRig {
 protected:
  // `fields` are further ones of the request.
  uint64_t Enter(const std::string& node, const std::string& fields = "") {
    auto call =
        Parse<v1::Call>("join_team { team: 't' incarnation: '" + node + "' " + fields + "}");
    if (call.join_team().size() == 0) call.mutable_join_team()->set_size(2);
    const uint64_t id = Send(call);
    if (Ending(id).ok() && !replies_[id].empty()) team_id_ = Latest(id).id();
    return id;
  }

  const v1::TeamInfo& Latest(uint64_t call) { return replies_[call].back().join_team().team(); }
  uint32_t IdOf(uint64_t call) { return replies_[call].back().join_team().node_id(); }
  void Break(uint64_t call) { Send(absl::StrCat("id: ", call, " hang_up {}")); }
  std::string TeamId() const { return absl::StrCat("team_id: ", team_id_, " "); }

  uint64_t Arrive(const std::string& node, int number, const std::string& fields = "") {
    return Send(absl::StrCat("barrier { ", TeamId(), "incarnation: '", node, "' number: ", number,
                             " ", fields, " }"));
  }

  bool Opened(uint64_t call) { return !replies_[call].empty() && replies_[call][0].has_barrier(); }

  void Leave(const std::string& node, const std::string& fields = "") {
    EXPECT_OK(Call("leave_team { " + TeamId() + "incarnation: '" + node + "' " + fields + " }"));
  }

  void Finish() { EXPECT_OK(Call("finish_team { " + TeamId() + "}")); }

  uint64_t team_id_ = 0;
};

TEST_F(Teams, GivesIdsAndRefusesWhatDoesNotFit) {
  const uint64_t a = Enter("a", "node_id: 1 role: 'learner' labels: 'gpu'");
  EXPECT_EQ(Latest(a).nodes(0).state(), v1::NODE_STATE_ABSENT);
  EXPECT_THAT(Ending(Enter("b", "node_id: 1")), FailsWith(kAlreadyExists, "node 1 of team `t`"));
  EXPECT_THAT(Ending(Enter("b", "size: 3")), FailsWith(kFailedPrecondition, "2 nodes, not 3"));
  const uint64_t b = Enter("b");
  EXPECT_EQ(IdOf(b), 0);
  EXPECT_EQ(Latest(b).nodes(1).role(), "learner");
  EXPECT_EQ(Latest(b).nodes(1).labels(0), "gpu");
  EXPECT_EQ(Latest(a).nodes(0).state(), v1::NODE_STATE_LIVE);
  EXPECT_THAT(Ending(Enter("c")), FailsWith(kFailedPrecondition, "all its 2 nodes"));
  EXPECT_OK(Ending(a));
}

TEST_F(Teams, RefusesBadInputAndWhatIsOverALimit) {
  EXPECT_THAT(Ending(Enter("a", "node_id: 2")), FailsWith(kInvalidArgument, "`node_id`"));
  EXPECT_THAT(Ending(Enter("")), FailsWith(kInvalidArgument, "`incarnation`"));
  EXPECT_THAT(Ending(Enter("a", "size: 1025")), FailsWith(kResourceExhausted, "limit of 1024"));
  EXPECT_THAT(Ending(Arrive("a", 0)), FailsWith(kInvalidArgument, "count from 1"));
  EXPECT_THAT(Ending(Arrive("a", 1)), FailsWith(kNotFound, "no run"));
  options_.max_teams = 0;
  Restart();
  EXPECT_THAT(Ending(Enter("a")), FailsWith(kResourceExhausted, "runs of teams"));
}

TEST_F(Teams, ABarrierOpensDurablyWithThePositionOfEarlierEvents) {
  const std::string topic = Latest(Enter("a")).topic();
  const uint64_t first = Arrive("a", 1);
  Enter("b");
  const v1::Reply published = Call("publish { topic: '" + topic + "' events {} }").value();
  EXPECT_FALSE(Opened(first));
  StallStore();
  const uint64_t second = Arrive("b", 2);
  EXPECT_FALSE(Opened(first));
  ResumeStore();
  ASSERT_TRUE(Opened(first));
  EXPECT_EQ(replies_[first][0].barrier().position(), published.publish().position());
  EXPECT_FALSE(Opened(second));
  Restart();
  EXPECT_TRUE(Opened(Arrive("a", 1)));
}

TEST_F(Teams, ATimeoutNamesWhoIsMissing) {
  Enter("a");
  const uint64_t barrier = Arrive("a", 1, kTimeout);
  Advance(absl::Seconds(1));
  EXPECT_THAT(Ending(barrier), FailsWith(kDeadlineExceeded, "for node 1 (never joined)"));
}

TEST_F(Teams, ANodeDiesAfterItsGraceUnlessItComesBack) {
  const uint64_t a = Enter("a");
  Break(Enter("b"));
  const uint64_t barrier = Arrive("a", 1);
  Advance(absl::Seconds(2));
  const uint64_t back = Enter("b", TeamId());
  Advance(absl::Minutes(1));
  const uint64_t newer = Enter("b", TeamId());
  EXPECT_THAT(Ending(back), FailsWith(kAborted, "newer call"));
  EXPECT_THAT(replies_[barrier], IsEmpty());
  Break(newer);
  Advance(absl::Seconds(3));
  EXPECT_EQ(Latest(a).nodes(1).state(), v1::NODE_STATE_DEAD);
  EXPECT_FALSE(Latest(a).finished());
  EXPECT_THAT(Ending(barrier), FailsWith(kAborted, "node 1 of team `t` died before barrier 1"));
  EXPECT_THAT(Ending(Enter("b", TeamId())), FailsWith(kAborted, "given up for dead"));
  EXPECT_EQ(IdOf(Enter("c")), 1);
  EXPECT_TRUE(Opened(Arrive("c", 1)));
}

TEST_F(Teams, NodesHaveTimeToComeBackAfterARestart) {
  Enter("a");
  Enter("b");
  Restart();
  Advance(absl::Seconds(9));
  const uint64_t a = Enter("a", TeamId());
  EXPECT_EQ(Latest(a).nodes(1).state(), v1::NODE_STATE_LIVE);
  Advance(absl::Seconds(1));
  EXPECT_EQ(Latest(a).nodes(0).state(), v1::NODE_STATE_LIVE);
  EXPECT_EQ(Latest(a).nodes(1).state(), v1::NODE_STATE_DEAD);
}

TEST_F(Teams, LeavingIsNotDying) {
  const uint64_t a = Enter("a");
  const uint64_t b = Enter("b");
  const uint64_t barrier = Arrive("a", 1);
  Leave("b");
  Leave("b", "failure: 'too late to matter'");
  EXPECT_TRUE(replies_[b].back().last());
  EXPECT_OK(Ending(b));
  EXPECT_EQ(Latest(a).nodes(1).state(), v1::NODE_STATE_LEFT);
  ASSERT_TRUE(Opened(barrier));
  EXPECT_FALSE(replies_[barrier][0].barrier().finished());
  EXPECT_THAT(Ending(Arrive("b", 2)), FailsWith(kAborted, "has left"));
}

TEST_F(Teams, ABarrierWaitsForARecoveringNodeButNotForEver) {
  const uint64_t a = Enter("a");
  Break(Enter("b", kRecovers));
  const uint64_t first = Arrive("a", 1, kTimeout);
  Advance(absl::Seconds(50));
  EXPECT_EQ(Latest(a).nodes(1).state(), v1::NODE_STATE_RECOVERING);
  const uint64_t c = Enter("c", absl::StrCat(kRecovers, "node_id: 1"));
  Arrive("c", 1);
  EXPECT_TRUE(Opened(first));

  const uint64_t d = Enter("d", absl::StrCat(kRecovers, "node_id: 1 restarted: true"));
  EXPECT_THAT(Ending(c), FailsWith(kAborted, "was replaced"));
  EXPECT_EQ(Latest(d).barrier(), 1);
  Leave("d", "failure: 'out of memory'");
  const uint64_t second = Arrive("a", 2, kTimeout);
  Advance(absl::Seconds(59));
  EXPECT_THAT(replies_[second], IsEmpty());
  Advance(absl::Seconds(1));
  EXPECT_THAT(Ending(second), FailsWith(kAborted, "out of memory"));
}

TEST_F(Teams, FinishOpensBarriersReachesLateNodesAndFreesTheName) {
  const v1::TeamInfo run = Latest(Enter("a"));
  const uint64_t barrier = Arrive("a", 1);
  Finish();
  ASSERT_TRUE(Opened(barrier));
  EXPECT_TRUE(replies_[barrier][0].barrier().finished());
  Leave("a");
  Restart();
  EXPECT_TRUE(Latest(Enter("late")).finished());
  EXPECT_TRUE(Latest(Enter("again", "node_id: 0 restarted: true")).finished());

  const v1::TeamInfo next = Latest(Enter("fresh"));
  EXPECT_FALSE(next.finished());
  EXPECT_NE(next.topic(), run.topic());
  Restart();
  EXPECT_EQ(Latest(Enter("second")).id(), next.id());
}

TEST_F(Teams, AnAbandonedRunMakesWayAndIsCleanedUp) {
  const size_t rows = store_.rows.size();
  const uint64_t a = Enter("a", "node_id: 0");
  ASSERT_OK(Call("publish { topic: '" + Latest(a).topic() + "' events {} }"));
  Break(a);
  Enter("b", "node_id: 0");
  EXPECT_NE(team_id_, Latest(a).id());
  Leave("b");
  Advance(absl::Minutes(11));
  EXPECT_THAT(Ending(Enter("b", TeamId())), FailsWith(kNotFound, "no run"));
  EXPECT_THAT(Call("list_topics {}").value().list_topics().topics(), IsEmpty());
  Advance(absl::Hours(7 * 24));
  EXPECT_THAT(store_.rows, SizeIs(rows));
}

}  // namespace
}  // namespace towline::testing
