// What a handler is given, and what becomes of all that it can return or throw.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "absl/base/attributes.h"
#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "tests/support/parse.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/machine/cpus.h"
#include "worker/worker.h"

namespace towline::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Optional;

class HandlerTest : public ::testing::Test {
 protected:
  // Starts the worker at the first call.
  v1::Outcome Run(const std::string& input) {
    if (++attempts_ == 1) {
      coordinator_.AcknowledgeAll();
      EXPECT_OK(worker_.Start());
    }
    coordinator_.Send(Tasks("h", attempts_, {input}));
    return coordinator_.AwaitOutcome(attempts_);
  }

  uint64_t attempts_ = 0;
  FakeCoordinator coordinator_;
  Worker worker_{coordinator_.Options(1)};
};

TEST_F(HandlerTest, MessagesGoInAndOutAndBadInputIsNamed) {
  ASSERT_OK((worker_.Handle<v1::TaskRef, v1::BlobRef>("h", [](const v1::TaskRef& in) {
    v1::BlobRef out;
    out.set_size_bytes(in.index() + 1);
    return out;
  })));
  EXPECT_THAT(Run("\xff\xff").failure().message(),
              AllOf(HasSubstr("bad input"), HasSubstr("towline.v1.TaskRef")));
  v1::TaskRef in;
  in.set_index(41);
  ASSERT_OK_AND_ASSIGN(const v1::BlobRef out,
                       FromPacket<v1::BlobRef>(Run(in.SerializeAsString()).output()));
  EXPECT_EQ(out.size_bytes(), 42);
}

TEST_F(HandlerTest, ContextDescribesTheAttempt) {
  ASSERT_OK((worker_.Handle<std::string, std::string>(
      "h", [](const std::string& in, TaskContext& context) -> absl::StatusOr<std::string> {
        TOWLINE_ASSIGN_OR_RETURN(const std::string first, context.DependencyOutput<std::string>(0));
        return absl::StrCat(in, " ", Spell(context.task()), " ", context.attempt(), " ",
                            context.generation(), " ", context.resources().at("gpu"), " ", first);
      })));
  EXPECT_THAT(Run("").failure().message(), HasSubstr("no dependency 0"));
  coordinator_.Send(R"(batches {
    handler: 'h' group_id: 4 resources { key: 'gpu' value: 2 } dependencies { output { data: 'd' } }
    tasks { attempt_id: 9 input { data: 'in' } index: 5 generation: 6 earlier_attempts: 7 } })");
  EXPECT_EQ(coordinator_.AwaitOutcome(9).output().data(), "in group_id: 4 index: 5 8 6 2 d");
}

TEST_F(HandlerTest, ErrorKeepsItsOutputAndNamesTheHandler) {
  const int line = __LINE__ + 1;
  ASSERT_OK(worker_.HandleRaw("h", [](TaskContext& context) {
    context.output().set_data("partial");
    return absl::NotFoundError("no such \xff" + context.input().data());
  }));
  const v1::Outcome outcome = Run("thing");
  EXPECT_EQ(outcome.output().data(), "partial");
  EXPECT_EQ(outcome.failure().message(), "NOT_FOUND: no such ?thing");
  EXPECT_THAT(
      outcome.failure().stack_trace(),
      ::testing::ContainsRegex(absl::StrCat("`h`.*handler_test.cc:(", line, "|", line + 3, ")")));
  EXPECT_EQ(Run(std::string(kMiB, 'x')).failure().message().size(), kMaxFailureMessageBytes);
}

ABSL_ATTRIBUTE_NOINLINE void ThrowAndCatchHere() {
  try {
    throw std::runtime_error("handled");
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(error.what(), "handled");
  }
}

ABSL_ATTRIBUTE_NOINLINE std::string ThrowFromHere(const std::string& kind) {
  if (kind == "standard") throw std::invalid_argument("boom");
  if (kind == "odd") throw 42;
  return kind.substr(100) + "!";
}

TEST_F(HandlerTest, ExceptionShowsWhereItWasThrown) {
  ASSERT_OK((worker_.Handle<std::string, std::string>("h", [](const std::string& kind) {
    ThrowAndCatchHere();
    return ThrowFromHere(kind);
  })));
  for (const auto& [kind, message] :
       std::map<std::string, std::string>{{"standard", "std::invalid_argument: boom"},
                                          {"odd", "an exception of type int"},
                                          {"library", "std::out_of_range: basic_string::substr"}}) {
    const v1::Failure failure = Run(kind).failure();
    EXPECT_THAT(failure.message(), ::testing::StartsWith(message));
    EXPECT_THAT(failure.stack_trace(),
                AllOf(HasSubstr("ThrowFromHere"), HasSubstr("handler `h`"),
                      Not(HasSubstr("ThrowAndCatchHere")), Not(HasSubstr("__cxa_throw")),
                      Not(HasSubstr("RunTasks"))));
  }
}

TEST_F(HandlerTest, MalformedOutputFailsOnlyItsTask) {
  ASSERT_OK((worker_.Handle<std::string, Packet>("h", [](const std::string& flaw) {
    Packet out;
    out.set_data("data");
    if (flaw == "type") out.set_type("\xff");
    if (flaw == "UTF-8") (*out.mutable_metadata())["key"] = "\xff";
    if (flaw == "limit") (*out.mutable_metadata())["key"] = std::string(kMaxMetadataBytes, 'x');
    if (flaw == "blob") out.mutable_blob()->set_size_bytes(1);
    return out;
  })));
  for (const std::string flaw : {"type", "UTF-8", "limit", "blob"}) {
    const v1::Outcome outcome = Run(flaw);
    EXPECT_EQ(outcome.failure().reason(), v1::FAILURE_REASON_INVALID_OUTPUT);
    EXPECT_THAT(outcome.failure().message(), HasSubstr(flaw));
    EXPECT_FALSE(outcome.has_output());
  }
  EXPECT_EQ(Spell(Run("none").output()), "data: \"data\"");
}

TEST_F(HandlerTest, SmallStreamsStayInThePacket) {
  ASSERT_OK(worker_.HandleRaw("h", [](TaskContext& context) {
    TOWLINE_RETURN_IF_ERROR(context.WriteOutput(">"));
    return context.ReadInput([&](absl::string_view piece) { return context.WriteOutput(piece); });
  }));
  EXPECT_EQ(Run("one").output().data(), ">one");
  EXPECT_EQ(Run("two").output().data(), ">two");
}

// Returns the quota that a file system with these files tells.
std::optional<uint32_t> QuotaOf(const std::map<std::string, std::string>& files) {
  const std::string root = MakeTestFolder();
  for (const auto& [path, content] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << content << "\n";
  }
  return CgroupCpuQuota(root);
}

TEST(CpusTest, TakesTightestVersion2QuotaOfGroupAndAncestors) {
  std::map<std::string, std::string> files = {
      {"/proc/self/cgroup", "0::/a/b/c"},
      {"/proc/self/mountinfo", "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw"},
      {"/cg/a/b/c/cpu.max", "max 100000"}};
  EXPECT_EQ(QuotaOf(files), std::nullopt);
  files["/cg/a/b/cpu.max"] = "800000 100000";
  files["/cg/a/cpu.max"] = "250000 100000";
  EXPECT_THAT(QuotaOf(files), Optional(3));
}

TEST(CpusTest, ReadsVersion1QuotaInAContainer) {
  std::map<std::string, std::string> files = {
      {"/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/x\n0::/"},
      {"/proc/self/mountinfo", "1 2 0:3 /docker/x /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct"},
      {"/cg/cpu/cpu.cfs_period_us", "100000"},
      {"/cg/cpu/cpu.cfs_quota_us", "-1"}};
  EXPECT_EQ(QuotaOf(files), std::nullopt);
  files["/cg/cpu/cpu.cfs_quota_us"] = "50000";
  EXPECT_THAT(QuotaOf(files), Optional(1));
  EXPECT_EQ(QuotaOf({}), std::nullopt);
}

TEST(CpusTest, UnescapesThePathsOfMounts) {
  EXPECT_THAT(
      QuotaOf({{"/proc/self/cgroup", R"(0::/a\x2db)"},
               {"/proc/self/mountinfo", R"(1 2 0:3 /a\134x2db /c\040g ro - cgroup2 cgroup2 rw)"},
               {"/c g/cpu.max", "200000 100000"}}),
      Optional(2));
}

TEST(CpusTest, ObeysAffinity) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(UsableCpus(), 1);
  }).join();
}

}  // namespace
}  // namespace towline::testing
