// TaskOptions.secrets reach workers, and are in no row but their own.

#include <map>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

class TaskSecrets : public CoreRig {
 protected:
  static std::string With(const std::string& name, const std::string& value) {
    return absl::StrCat("options { secrets { key: '", name, "' value: '", value, "' } } ");
  }

  absl::StatusOr<v1::Reply> Ask(const std::string& call, const std::string& fields = "") {
    return Call(call + " { group { name: 'g' } " + fields + " }");
  }

  // Fails the next task, and returns the secrets that it came with.
  std::map<std::string, std::string> FailNext() {
    FakeWorker& worker = Join();
    const auto secrets = worker.held.at(0).batch.secrets();
    Fail(worker);
    Report(worker, Parse<v1::WorkRequest>("goodbye: true"));
    return {secrets.begin(), secrets.end()};
  }

  int RowsWith(const std::string& value) const {
    int count = 0;
    for (const auto& [id, row] : store_.rows) {
      EXPECT_FALSE(row.page != nullptr && absl::StrContains(*row.page, value));
      if (!absl::StrContains(row.record, value)) continue;
      EXPECT_TRUE(row.secret);
      ++count;
    }
    return count;
  }
};

TEST_F(TaskSecrets, EachTaskGetsItsOwnAfterARestart) {
  Submit("g", 1, With("A", "first-value"));
  Submit("g", 1, With("A", "first-value"));
  Submit("g", 1);
  Submit("g", 1, With("A", "second-value"));
  EXPECT_EQ(RowsWith("first-value"), 1);
  Restart();
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "first-value")));
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "first-value")));
  EXPECT_THAT(FailNext(), IsEmpty());
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "second-value")));
}

TEST_F(TaskSecrets, TheyGoAtReleaseEvenIfResultsAreStillNeeded) {
  const uint64_t group = Submit("g", 1, With("A", "the-value"));
  FakeWorker& worker = Join();
  Succeed(worker);
  Submit("later", 1, absl::StrCat("handler: 'absent' dependencies { group_id: ", group, " }"));
  EXPECT_OK(Ask("release"));
  EXPECT_EQ(RowsWith("the-value"), 0);
  Restart();
  EXPECT_EQ(Info("later").counts().waiting(), 1);
}

TEST_F(TaskSecrets, AnAnonymousGroupForgetsThemWithItsTasks) {
  Submit("", 0, "group { token: 't' }");
  Submit("", 1, "group { token: 't' } " + With("A", "the-value"));
  Succeed(Join());
  EXPECT_EQ(RowsWith("the-value"), 1);
  const uint64_t wait = Send("wait_all { group { token: 't' } follow: true }");
  auto acknowledge = Parse<v1::Call>("acknowledge { position: 1 }");
  acknowledge.set_id(wait);
  core_->OnCall(kClient, acknowledge);
  Advance(absl::Seconds(1));
  EXPECT_EQ(RowsWith("the-value"), 0);
}

TEST_F(TaskSecrets, ACorrectionReplacesOnlyThoseThatItNames) {
  Submit("g", 1, With("A", "a1"));
  FailNext();
  EXPECT_OK(Ask("retry", With("B", "b1")));
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "a1"), Pair("B", "b1")));
  EXPECT_OK(Ask("retry", With("A", "a2")));
  Restart();
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "a2"), Pair("B", "b1")));
  EXPECT_OK(Ask("retry", With("C", std::string(kMaxSecretsBytes / 2, 'c'))));
  FailNext();
  EXPECT_THAT(Ask("retry", With("D", std::string(kMaxSecretsBytes / 2, 'd'))),
              FailsWith(kResourceExhausted, "secrets"));
}

TEST_F(TaskSecrets, ACorrectionBringsThoseOfTheGroupsNote) {
  Submit("g", 2, With("A", "old"));
  FailNext();
  FailNext();
  EXPECT_OK(Ask("retry", "indices: 0 note: 'job' " + With("A", "new")));
  FailNext();
  EXPECT_OK(Ask("retry", "indices: 1 " + With("B", "b")));
  Restart();
  EXPECT_THAT(FailNext(), ElementsAre(Pair("A", "new"), Pair("B", "b")));
}

TEST_F(TaskSecrets, ARepeatWithAnotherValueIsAConflict) {
  const std::string task = "handler: 'work' keys: 'k' inputs {} ";
  EXPECT_OK(Ask("submit", task + With("A", "1")));
  EXPECT_OK(Ask("submit", task + With("A", "1")));
  EXPECT_THAT(Ask("submit", task + With("A", "2")), FailsWith(kAlreadyExists, "secret"));
  EXPECT_THAT(Ask("submit", task), FailsWith(kAlreadyExists, "secret"));
}

TEST_F(TaskSecrets, TheGroupHasThoseThatCameWithItsNote) {
  const auto match = [this](const std::string& name, const std::string& value) {
    return Ask("submit", "match_secrets: true " + With(name, value)).status().code();
  };
  EXPECT_EQ(match("A", "1"), kOk);
  Submit("g", 1, With("A", "2"));
  EXPECT_EQ(match("A", "2"), kAlreadyExists);
  EXPECT_OK(Ask("retry", "note: '' " + With("B", "1")));
  Restart();
  EXPECT_EQ(match("A", "1"), kOk);
  EXPECT_EQ(match("B", "1"), kOk);
  EXPECT_OK(Ask("retry", "note: '' " + With("A", "2")));
  EXPECT_EQ(match("A", "1"), kAlreadyExists);
  EXPECT_EQ(match("A", "2"), kOk);
}

}  // namespace
}  // namespace towline::testing
