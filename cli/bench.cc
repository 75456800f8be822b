#include "bench/bench.h"

#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/signals.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

// Digits beyond these would be noise.
std::string Rounded(double value) {
  return absl::StrFormat("%.*f", value >= 100 ? 0 : value >= 10 ? 1 : value >= 0.1 ? 2 : 4, value);
}

class Bench final : public Subcommand {
 public:
  Help help() const override {
    return {"bench", "Measure this machine", "",
            "It starts a coordinator and workers on loopback, checks every result, and compares\n"
            "them with a bare gRPC relay, the floor. Tasks are 16-byte echoes unless it says\n"
            "otherwise. It takes a minute or two.\n\n"
            "Example:\n"
            "  towline bench --data /mnt/ssd --json\n"};
  }

  void Declare(Flags& flags) override {
    flags.Switch("--scale", scale_, "Measure large backlogs, many workers and restarts instead");
    flags.Switch("--quick", quick_, "Use a hundredth of the tasks: a check, not a measurement");
    flags.Value("--data", "DIR", parent_folder_, "A folder on the disk to measure (/var/tmp)");
    flags.Switch("--json", json_, "Print one JSON object");
    flags.Rest(role_);
  }

  absl::StatusOr<int> Run() override {
    if (!role_.empty()) {
      TOWLINE_RETURN_IF_ERROR(bench::PlayRole(role_));
      return kExitOk;
    }
    CatchSignals(1);
    const bench::Settings settings{
        .folder = absl::StrCat(parent_folder_, "/towline-bench-", RandomId()),
        .size = quick_ ? 0.01 : 1,
        .report = [this](const bench::Figure& figure) { return Report(figure); }};
    TOWLINE_RETURN_IF_ERROR(CreateFolder(settings.folder));
    const absl::Cleanup remove_folder = [&settings] {
      std::error_code ignored;
      std::filesystem::remove_all(settings.folder, ignored);
    };
    TOWLINE_RETURN_IF_ERROR(scale_ ? bench::MeasureScale(settings) : bench::MeasureSpeed(settings));
    if (json_)
      TOWLINE_RETURN_IF_ERROR(Print(absl::StrCat("{", absl::StrJoin(fields_, ", "), "}\n")));
    return kExitOk;
  }

 private:
  absl::Status Report(const bench::Figure& figure) {
    if (CaughtSignal() != 0) return absl::CancelledError("interrupted");
    const bool compared = !figure.baseline.empty();
    if (json_) {
      // The keys are our own, and need no escapes.
      fields_.push_back(absl::StrFormat(R"("%s": %s)", figure.key, Rounded(figure.value)));
      if (compared)
        fields_.push_back(absl::StrFormat(R"("%s_ratio": %.3f)", figure.key, figure.ratio));
      return absl::OkStatus();
    }
    return Print(absl::StrFormat(
        "%-48s %10s %s\n", (compared ? "  " : "") + figure.label, Rounded(figure.value),
        compared ? absl::StrFormat("%-8s x %.2f", figure.unit, figure.ratio) : figure.unit));
  }

  bool scale_ = false;
  bool quick_ = false;
  bool json_ = false;
  std::string parent_folder_ = "/var/tmp";  // Unlike /tmp, it is seldom in memory.
  std::vector<std::string> role_;
  std::vector<std::string> fields_;
};

}  // namespace

std::unique_ptr<Subcommand> BenchSubcommand() { return std::make_unique<Bench>(); }

}  // namespace towline::cli
