#include <cstdint>
#include <string>

#include "cli/shell/flags.h"
#include "tests/support/status_matchers.h"

namespace towline::testing {
namespace {

absl::StatusOr<uint32_t> JobsOnSixCpus(const std::string& text) {
  cli::JobCount jobs;
  cli::Flags flags;
  flags.Value("-j", "N", jobs, "");
  TOWLINE_RETURN_IF_ERROR(flags.Parse({"-j", text}).status());
  return jobs.For(6);
}

TEST(JobCount, IsANumberOrFollowsFromTheCpus) {
  EXPECT_EQ(JobsOnSixCpus("8").value(), 8);
  EXPECT_EQ(JobsOnSixCpus("50%").value(), 3);
  EXPECT_EQ(JobsOnSixCpus("17.5%").value(), 2);
  EXPECT_EQ(JobsOnSixCpus("200%").value(), 12);
  EXPECT_EQ(JobsOnSixCpus("+0").value(), 6);
  EXPECT_EQ(JobsOnSixCpus("+2").value(), 8);
  EXPECT_EQ(JobsOnSixCpus("-1").value(), 5);
  EXPECT_EQ(JobsOnSixCpus("-9").value(), 1);
}

TEST(JobCount, AnythingElseIsRefused) {
  for (const char* text : {"0", "0%", "%", "+", "1.5", "+5%", "-+1", "inf%", "4294967296", "all"}) {
    EXPECT_THAT(JobsOnSixCpus(text), FailsWith(absl::StatusCode::kInvalidArgument, "50%")) << text;
  }
}

}  // namespace
}  // namespace towline::testing
