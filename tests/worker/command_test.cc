// The command runner, in a worker process of its own, on real programs.

#include "worker/command.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <sys/mman.h>
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/command/encoding.h"
#include "common/limits.h"
#include "tests/support/parse.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/fake_coordinator.h"
#include "worker/exec/output.h"

namespace towline::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Truly;
using Words = std::vector<std::string>;

v1::Command Template(const Words& argv) {
  v1::Command command;
  command.mutable_argv()->Add(argv.begin(), argv.end());
  return command;
}

Words Expand(const Words& argv, const std::string& item) {
  return ExpandCommand(Template(argv), {.item = {item}, .index = 4, .slot = 1}).value();
}

TEST(ExpandCommandTest, TakesPathsApart) {
  const Words all = {"{.}", "{/}", "{//}", "{/.}"};
  EXPECT_THAT(Expand(all, "d/a.1.log"), ElementsAre("d/a.1", "a.1.log", "d", "a.1"));
  EXPECT_THAT(Expand(all, "plain"), ElementsAre("plain", "plain", ".", "plain"));
  EXPECT_THAT(Expand(all, "/a.b"), ElementsAre("/a", "a.b", "/", "a"));
  EXPECT_THAT(Expand(all, "d.x/.rc"), ElementsAre("d.x/.rc", ".rc", "d.x", ".rc"));
  EXPECT_THAT(Expand(all, "a//b/"), ElementsAre("a//b/", "b", "a", "b"));
  EXPECT_THAT(Expand(all, ".."), ElementsAre("..", "..", ".", ".."));
  EXPECT_THAT(Expand(all, "/"), ElementsAre("/", "/", "/", "/"));
  EXPECT_THAT(Expand(all, ""), ElementsAre("", "", ".", ""));
}

TEST(ExpandCommandTest, ReplacesOnlyPlaceholders) {
  EXPECT_THAT(Expand({"{#}-{%}", "<{}{}>", "{a}{", "{{}"}, "{#}"),
              ElementsAre("5-2", "<{#}{#}>", "{a}{", "{{#}"));
  EXPECT_THAT(Expand({"awk", "{{print}}", "{{}}", "{{/.}}"}, "f"),
              ElementsAre("awk", "{{print}}", "{}", "{/.}", "f"));
  v1::Command literal = Template({"find", "{}", "{{}}"});
  literal.set_literal(true);
  EXPECT_THAT(ExpandCommand(literal, {{"ignored"}}).value(), ElementsAre("find", "{}", "{{}}"));
}

TEST(QuoteCommandTest, QuotesWhatAShellWouldTouch) {
  EXPECT_EQ(QuoteCommand({"./a-b", "", "it's $x", "a\nb\xff'"}),
            R"(./a-b '' 'it'\''s $x' $'a\nb\377\047')");
}

TEST(ParcelReaderTest, ReadsWhatProtobufWroteHoweverItIsCut) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    v1::CommandResult written;
    written.set_exit_code(static_cast<int>(random() % 300) - 1);
    written.set_signal(static_cast<int>(random() % 2));
    written.set_stdout_data(std::string(random() % 400, '\x80'));
    written.set_stderr_data(std::string(random() % 3, 'e'));
    v1::CommandResult streams;
    const auto into = [](std::string* text) {
      return [text](absl::string_view piece) {
        absl::StrAppend(text, piece);
        return absl::OkStatus();
      };
    };
    v1::CommandResult read;
    ParcelReader reader(read,
                        {into(streams.mutable_stdout_data()), into(streams.mutable_stderr_data())});
    const std::string bytes = written.SerializeAsString();
    for (absl::string_view piece : absl::StrSplit(bytes, absl::ByLength(1 + round % 9))) {
      ASSERT_OK(reader.Add(piece));
    }
    ASSERT_OK(reader.Finish());
    read.MergeFrom(streams);
    ASSERT_EQ(read.SerializeAsString(), bytes);
  }
}

TEST(ParcelReaderTest, RefusesOtherBytesAndPassesErrorsOn) {
  const auto read = [](absl::string_view bytes) {
    v1::CommandResult result;
    return ReadParcel([bytes](Blobs::Sink sink) { return sink(bytes); }, result,
                      {[](absl::string_view) { return absl::OkStatus(); },
                       [](absl::string_view) { return absl::AbortedError("sink"); }});
  };
  for (const std::string& bytes : Words{"\x1a\x05xy", "\x08", "\x0f", std::string(11, '\x80')}) {
    EXPECT_THAT(read(bytes), FailsWith(absl::StatusCode::kDataLoss, "CommandResult"));
  }
  EXPECT_THAT(read("\x22\x01x"), FailsWith(absl::StatusCode::kAborted, "sink"));
}

TEST(CommandOutputTest, TheStreamsTogetherAreAtMostABlob) {
  // Addresses without memory, so that reading any of it would end the test.
  void* const nothing = mmap(nullptr, kMaxBlobBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(nothing, MAP_FAILED);
  internal::CommandOutput output;
  ASSERT_OK(output.Append(v1::OUTPUT_STREAM_STDOUT, "x"));
  EXPECT_THAT(output.Append(v1::OUTPUT_STREAM_STDERR, {static_cast<char*>(nothing), kMaxBlobBytes}),
              FailsWith(absl::StatusCode::kResourceExhausted, "limit of 64 GiB"));
  munmap(nothing, kMaxBlobBytes);
}

// Returns a letter of `ps`, or 'X' if the process is gone.
char StateOf(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), line);
  return line.empty() ? 'X' : line[line.rfind(')') + 2];
}

bool IsDead(pid_t pid) { return absl::StrContains("XZ", StateOf(pid)); }

// Starts four processes that would run for long, and writes their ids to `pids`: the shell, a child
// that ignores SIGTERM, one in a session of its own, and an orphan in one, with no environment.
constexpr char kBrood[] = R"sh(
  echo begun
  sh -c 'trap "" TERM; echo $$ >> "$PIDS"; exec sleep 100' &
  setsid sh -c 'echo $$ >> "$PIDS"; exec sleep 100' &
  (setsid sh -c 'echo $$ >> "$PIDS"; exec env -i sleep 100' &)
  echo $$ >> "$PIDS"
  wait)sh";

class CommandTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directory(scratch_);
    coordinator_.AcknowledgeAll();
    Words argv = {"tests/worker/command_worker", coordinator_.Options(1).endpoint.address};
    Words environment = {"PATH=/usr/bin:/bin",   "TMPDIR=" + scratch_,       "KEPT=1", "OLD=1",
                         "TOWLINE_TOKEN=secret", "TOWLINE_TOKEN_FILE=secret"};
    ASSERT_EQ(posix_spawn(&worker_, argv[0].c_str(), nullptr, nullptr, Pointers(argv).data(),
                          Pointers(environment).data()),
              0);
  }

  void TearDown() override { KillWorker(); }

  static std::vector<char*> Pointers(Words& words) {
    std::vector<char*> pointers;
    for (std::string& word : words) pointers.push_back(word.data());
    pointers.push_back(nullptr);
    return pointers;
  }

  void KillWorker() {
    if (worker_ <= 0) return;
    kill(worker_, SIGKILL);
    waitpid(std::exchange(worker_, 0), nullptr, 0);
  }

  v1::Command Shell(const std::string& script) const {
    v1::Command command = Template({"sh", "-c", script});
    command.set_literal(true);
    command.set_folder(folder_);
    command.add_environment("PIDS=" + folder_ + "/pids");
    return command;
  }

  void Start(const v1::Command& command, const std::string& item = "", int timeout_s = 0) {
    v1::WorkResponse response = Tasks(kCommandHandler, ++attempts_, {item});
    v1::Batch& batch = *response.mutable_batches(0);
    *batch.mutable_shared() = ToPacket(command);
    if (timeout_s > 0) batch.mutable_timeout()->set_seconds(timeout_s);
    coordinator_.Send(response);
  }

  // Waits for the last command, and sets `failure_`.
  v1::CommandResult Finish() {
    const v1::Outcome outcome = coordinator_.AwaitOutcome(attempts_);
    failure_ = outcome.failure();
    return FromPacket<v1::CommandResult>(outcome.output()).value();
  }

  v1::CommandResult Run(const v1::Command& command, const std::string& item = "") {
    Start(command, item);
    return Finish();
  }

  std::vector<pid_t> AwaitPids(size_t count) const {
    std::vector<pid_t> pids;
    EXPECT_TRUE(Eventually([&] {
      std::ifstream file(folder_ + "/pids");
      pids.assign(std::istream_iterator<pid_t>(file), {});
      return pids.size() == count;
    }));
    return pids;
  }

  const std::string folder_ = MakeTestFolder();
  const std::string scratch_ = folder_ + "/tmp";
  FakeCoordinator coordinator_;
  pid_t worker_ = 0;
  uint64_t attempts_ = 0;
  v1::Failure failure_;
};

TEST_F(CommandTest, ItemStaysOneWordOfData) {
  const std::string item = "a b\n'$(touch x)' \xff {}";
  EXPECT_EQ(Run(Template({"printf", "[%s]"}), item).stdout_data(), "[" + item + "]");
  EXPECT_EQ(failure_.message(), "");
  EXPECT_EQ(Run(Template({"echo", "{#}", "{%}"})).stdout_data(), "2 1\n");
}

TEST_F(CommandTest, FailureKeepsStreamsAndStatus) {
  EXPECT_EQ(Spell(Run(Shell("echo out; echo err >&2; exit 3"))),
            R"(exit_code: 3 stdout_data: "out\n" stderr_data: "err\n")");
  EXPECT_EQ(failure_.message(), "sh ended with exit code 3");
  EXPECT_EQ(Spell(Run(Shell("kill -KILL 0"))), "exit_code: 137 signal: 9");
  EXPECT_THAT(failure_.message(), HasSubstr("signal 9"));
}

TEST_F(CommandTest, ProgramIsFoundByTheCommandsPathOrNamedAsMissing) {
  v1::Command command = Template({"tool"});
  command.set_folder(folder_);
  EXPECT_EQ(Run(command).exit_code(), 127);
  EXPECT_EQ(failure_.message(), "command not found: tool");

  std::ofstream(folder_ + "/tool") << "#!/bin/sh\necho found\n";
  command.add_environment("PATH=" + folder_);
  EXPECT_EQ(Run(command).exit_code(), 126);
  EXPECT_THAT(failure_.message(), HasSubstr("Permission denied"));
  std::filesystem::permissions(folder_ + "/tool", std::filesystem::perms::owner_all);
  EXPECT_EQ(Run(command).stdout_data(), "found\n");

  command.add_environment("PATH=/absent:/bin/sh:");  // The last entry is the working folder.
  EXPECT_EQ(Run(command).stdout_data(), "found\n");
  std::ofstream(folder_ + "/tool") << "echo no shell reads this\n";
  EXPECT_EQ(Run(command).exit_code(), 126);
  EXPECT_THAT(failure_.message(), HasSubstr("#! line"));
}

TEST_F(CommandTest, RefusesWhatCannotBeRun) {
  Run(v1::Command());
  EXPECT_THAT(failure_.message(), HasSubstr("`argv`"));
  Run(Template({"echo"}), std::string("a\0b", 3));
  EXPECT_THAT(failure_.message(), HasSubstr("NUL"));
  Run(Template({"echo"}), std::string(128 * kKiB, 'x'));
  EXPECT_THAT(failure_.message(), HasSubstr("131071 bytes"));
  v1::Command command = Shell("true");
  command.add_environment("NAME");
  Run(command);
  EXPECT_THAT(failure_.message(), HasSubstr("NAME=VALUE"));
  EXPECT_EQ(Run(Template({"echo"}), std::string(128 * kKiB - 1, 'x')).stdout_data().size(),
            128 * kKiB);
}

TEST_F(CommandTest, EnvironmentIsTheWorkersWithoutItsToken) {
  v1::Command command = Template({"env"});
  command.set_literal(true);
  command.set_folder(folder_);
  command.add_environment("OLD=2");
  const Words variables = absl::StrSplit(Run(command).stdout_data(), '\n', absl::SkipEmpty());
  EXPECT_THAT(variables, ::testing::UnorderedElementsAre("PATH=/usr/bin:/bin", "TMPDIR=" + scratch_,
                                                         "PWD=" + folder_, "KEPT=1", "OLD=2",
                                                         "TOWLINE_INDEX=0", "TOWLINE_ATTEMPT=1"));
}

TEST_F(CommandTest, InheritsNoSignalsNorDescriptors) {
  EXPECT_EQ(Run(Template({"grep", "^Sig[BI]"}), "/proc/self/status").stdout_data(),
            "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
  // 3 is the folder that `ls` is reading.
  EXPECT_EQ(Run(Template({"ls"}), "/proc/self/fd").stdout_data(), "0\n1\n2\n3\n");
  EXPECT_EQ(Run(Template({"readlink"}), "/proc/self/fd/0").stdout_data(), "/dev/null\n");
}

TEST_F(CommandTest, RunsInTheFolderOrElseInScratch) {
  v1::Command command = Shell("pwd -P; mkdir -p a/b; chmod 500 a .; false");
  command.set_folder(folder_ + "/absent");
  EXPECT_THAT(Run(command).stdout_data(), HasSubstr("/tmp/towline-task-"));
  EXPECT_THAT(failure_.message(), AllOf(HasSubstr("scratch folder"), HasSubstr("/absent")));
  EXPECT_TRUE(std::filesystem::is_empty(scratch_));

  command.set_strict_folder(true);
  EXPECT_EQ(Run(command).stdout_data(), "");
  EXPECT_THAT(failure_.message(), HasSubstr("/absent: No such file"));

  EXPECT_EQ(Run(Shell("touch made; false")).exit_code(), 1);
  EXPECT_THAT(failure_.message(), Not(HasSubstr("scratch")));
  EXPECT_TRUE(std::filesystem::exists(folder_ + "/made"));
}

TEST_F(CommandTest, BackgroundChildNeitherHangsTheTaskNorOutlivesIt) {
  EXPECT_EQ(Run(Shell("sleep 100 & echo $! > pids; echo done")).stdout_data(), "done\n");
  EXPECT_EQ(failure_.message(), "");
  EXPECT_THAT(AwaitPids(1), Each(Truly(IsDead)));
}

TEST_F(CommandTest, OutcomeThatWaitsForOthersIsNotHeldUpByALongTask) {
  v1::WorkResponse response = Tasks(kCommandHandler, ++attempts_, {"0", "100", "100", "100"});
  *response.mutable_batches(0)->mutable_shared() = ToPacket(Template({"sleep"}));
  coordinator_.Send(response);
  EXPECT_EQ(Finish().exit_code(), 0);
}

TEST_F(CommandTest, OutputThatCannotBeKeptEndsTheCommand) {
  std::filesystem::remove(scratch_);
  Run(Shell("echo $$ > pids; exec yes"));
  EXPECT_THAT(failure_.message(), HasSubstr("TMPDIR"));
  EXPECT_THAT(AwaitPids(1), Each(Truly(IsDead)));
}

TEST_F(CommandTest, NothingOutlivesCancellation) {
  Start(Shell(kBrood));
  const std::vector<pid_t> pids = AwaitPids(4);
  coordinator_.Send("cancel: 1");
  Finish();
  EXPECT_EQ(failure_.reason(), v1::FAILURE_REASON_CANCELLED);
  EXPECT_THAT(pids, Each(Truly(IsDead)));
  EXPECT_EQ(Run(Shell("echo next")).stdout_data(), "next\n");
}

TEST_F(CommandTest, NothingOutlivesATimeOutAndTheOutputIsKept) {
  Start(Shell(kBrood), "", /*timeout_s=*/2);
  EXPECT_THAT(Spell(Finish()),
              HasSubstr(R"(exit_code: 143 signal: 15 stdout_data: "begun\n" run_id: )"));
  EXPECT_EQ(failure_.reason(), v1::FAILURE_REASON_TIMED_OUT);
  EXPECT_THAT(AwaitPids(4), Each(Truly(IsDead)));
}

TEST_F(CommandTest, NothingOutlivesKillOfTheWorker) {
  v1::Command command = Shell(absl::StrCat("echo $PPID >> \"$PIDS\"", kBrood));
  command.clear_folder();
  Start(command);
  const std::vector<pid_t> pids = AwaitPids(5);
  ASSERT_FALSE(std::filesystem::is_empty(scratch_));
  KillWorker();
  for (const pid_t pid : pids) EXPECT_TRUE(Eventually([pid] { return IsDead(pid); })) << pid;
  EXPECT_TRUE(std::filesystem::is_empty(scratch_));
}

TEST_F(CommandTest, WorkerSurvivesItsGuardian) {
  Start(Shell("echo $PPID $$ > pids; exec sleep 100"));
  const std::vector<pid_t> pids = AwaitPids(2);
  ASSERT_EQ(pids.size(), 2);
  kill(pids[0], SIGKILL);
  Finish();
  EXPECT_THAT(failure_.message(), HasSubstr("task-guardian"));
  EXPECT_TRUE(Eventually([&] { return IsDead(pids[1]); }));

  const pid_t idle = std::stoi(Run(Shell("echo $PPID")).stdout_data());
  kill(idle, SIGKILL);
  ASSERT_TRUE(Eventually([idle] { return IsDead(idle); }));
  EXPECT_EQ(Run(Shell("echo again")).stdout_data(), "again\n");
}

}  // namespace
}  // namespace towline::testing
