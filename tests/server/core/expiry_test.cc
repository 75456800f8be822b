// What is left of a named group that has expired.

#include <string>

#include "absl/strings/str_cat.h"
#include "common/time.h"
#include "server/core/base/records.pb.h"
#include "tests/server/core/rig.h"

namespace towline::testing {
namespace {

using enum absl::StatusCode;

class Expiry : public CoreRig {
 protected:
  static constexpr char kWhen[] = "expired at 2027-01-15 08:00:01 UTC";

  // Returns the id that the group had.
  uint64_t Expire(const std::string& group, int tasks) {
    const uint64_t id = Submit(group, tasks, "group_options { keep { seconds: 1 } }");
    EXPECT_OK(Ask("cancel", "", group));
    Advance(absl::Seconds(1));
    return id;
  }

  int StoredNames() const {
    int count = 0;
    for (const auto& [id, row] : store_.rows) {
      records::Record record;
      EXPECT_TRUE(record.ParseFromString(row.record));
      if (record.has_expired_name()) ++count;
    }
    return count;
  }

  absl::StatusOr<v1::Reply> Ask(const std::string& call, const std::string& fields = "",
                                const std::string& group = "g") {
    return Call(absl::StrCat(call, " { group { name: '", group, "' } ", fields, " }"));
  }
};

TEST_F(Expiry, CallersAreToldWhenByNameAndById) {
  const uint64_t id = Expire("g", 2);
  Restart();
  EXPECT_THAT(Ask("wait_all"), FailsWith(kNotFound, absl::StrCat("group `g` ", kWhen)));
  EXPECT_THAT(Call(absl::StrCat("get_group { group { id: ", id, " } }")),
              FailsWith(kNotFound, kWhen));
  EXPECT_THAT(
      Ask("submit", absl::StrCat("handler: 'work' inputs {} dependencies { group_id: ", id, " }"),
          "other"),
      FailsWith(kNotFound, kWhen));
}

TEST_F(Expiry, TheNextGroupGoesOnWithTheIndices) {
  Expire("g", 2);
  EXPECT_THAT(Ask("submit", "handler: 'work' inputs {} first_index: 0"),
              FailsWith(kOutOfRange, kWhen));
  Submit("g", 1, "keys: 'k'");
  Restart();
  Succeed(Join());
  EXPECT_EQ(Info("g").first_index(), 2);
  EXPECT_EQ(Info("g").counts().total(), 1);
  ASSERT_EQ(Finished("g").size(), 1);
  EXPECT_EQ(Finished("g")[0].index(), 2);
  EXPECT_EQ(ResultsOf(Send("wait_all { group { name: 'g' } order: ORDER_COMPLETION }")).size(), 1);
  for (const char* call : {"wait_all", "cancel", "retry"}) {
    EXPECT_THAT(Ask(call, "indices: 1"),
                FailsWith(kNotFound, absl::StrCat("task 1 of group `g` ", kWhen)));
    EXPECT_OK(Ask(call, "indices: 2"));
  }
  Advance(absl::Hours(8 * 24));
  EXPECT_EQ(Ask("submit", "handler: 'work' inputs {}")->submit().first_index(), 3);
}

TEST_F(Expiry, ReleaseFreesTheNameForGood) {
  Expire("g", 2);
  EXPECT_EQ(StoredNames(), 1);
  EXPECT_OK(Ask("release"));
  EXPECT_EQ(StoredNames(), 0);
  Expire("g", 2);
  Submit("g", 1);
  EXPECT_EQ(Info("g").first_index(), 2);
  EXPECT_OK(Ask("release"));
  Submit("g", 1);
  EXPECT_EQ(Info("g").first_index(), 0);
}

TEST_F(Expiry, OnlyTheLatestNamesAreRemembered) {
  options_.max_expired_names = 2;
  Restart();
  for (const char* name : {"a", "b", "a", "c"}) Expire(name, 1);
  EXPECT_EQ(StoredNames(), 2);
  EXPECT_THAT(Ask("get_group", "", "a"), FailsWith(kNotFound, "expired"));
  EXPECT_THAT(Ask("get_group", "", "b"), FailsWith(kNotFound, "there is no group"));
}

TEST_F(Expiry, WithNoDefaultOnlyWhatWasAskedForExpires) {
  for (const char* name : {"earlier", "asked"}) {
    Submit(name, 0, name[0] == 'a' ? "group_options { keep { seconds: 604800 } }" : "");
  }
  options_.default_keep = kLongestDuration;
  Restart();
  Submit("later", 0);
  Advance(absl::Hours(365 * 24));
  EXPECT_OK(Ask("get_group", "", "earlier"));
  EXPECT_THAT(Ask("get_group", "", "asked"), FailsWith(kNotFound, "expired"));
  // A coordinator with the usual default may open the folder too.
  options_ = {};
  Restart();
  EXPECT_OK(Ask("get_group", "", "later"));
}

}  // namespace
}  // namespace towline::testing
