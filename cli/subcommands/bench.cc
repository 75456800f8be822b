#include "bench/bench.h"

#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace towline::cli {
namespace {

// Digits beyond these would be noise.
std::string Rounded(double value) {
  return absl::StrFormat("%.*f", value >= 100 ? 0 : value >= 10 ? 1 : value >= 0.1 ? 2 : 4, value);
}

std::string LineOf(const bench::Figure& figure) {
  if (!figure.ratio.has_value()) {
    return absl::StrFormat("%-52s %10s %s\n", figure.label, Rounded(figure.value), figure.unit);
  }
  const auto& range = figure.ratio_range;
  return absl::StrFormat(
      "  %-50s %10s %-8s x %.2f%s\n", figure.label, Rounded(figure.value), figure.unit,
      *figure.ratio,
      range.has_value() ? absl::StrFormat(" (%.2f to %.2f)", range->min, range->max) : "");
}

std::string ListOfWorkloads() {
  std::string list;
  for (const bench::Workload& workload : bench::Workloads()) {
    const absl::string_view flag = workload.suite == bench::Suite::kSpeed   ? ""
                                   : workload.suite == bench::Suite::kScale ? "--scale"
                                                                            : "--only";
    absl::StrAppendFormat(&list, "%-16s %-8s %s\n", workload.name, flag, workload.summary);
  }
  return list;
}

class Bench final : public Subcommand {
 public:
  Help help() const override {
    return {"bench", "Measure this machine", "",
            "It starts a coordinator and workers on loopback, checks every result, and compares\n"
            "them with a bare gRPC relay, the floor. Tasks are 16-byte echoes unless it says\n"
            "otherwise. An indented figure has its ratio to the one that heads it, and that\n"
            "ratio's range over the rounds. It takes several minutes.\n\n"
            "Example:\n"
            "  towline bench --only map,round-trip\n"
            "  towline bench --data /mnt/ssd --json\n"};
  }

  void Declare(Flags& flags) override {
    flags.Switch("--scale", scale_, "Measure large backlogs, many workers and restarts instead");
    flags.Value("--only", "NAME,...", only_, "Run these workloads instead");
    flags.Switch("--list", list_, "Print the workloads");
    flags.Value("--rounds", "N", settings_.rounds, "Take the median of N samples (3 to 7)");
    flags.Switch("--quick", quick_, "Use a hundredth of the tasks: a check, not a measurement");
    flags.Value("--data", "DIR", parent_folder_, "A folder on the disk to measure (/var/tmp)");
    flags.Value("--postgres", "URL", settings_.postgres_url,
                "An empty database, for --only postgres");
    flags.Switch("--json", json_, "Print one JSON object");
    flags.Rest(role_);
  }

  absl::StatusOr<int> Run() override {
    if (!role_.empty()) {
      TOWLINE_RETURN_IF_ERROR(bench::PlayRole(role_));
      return kExitOk;
    }
    if (list_) {
      TOWLINE_RETURN_IF_ERROR(Print(ListOfWorkloads()));
      return kExitOk;
    }
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<bench::Workload> workloads, Choose());
    if (settings_.rounds == 0) return absl::InvalidArgumentError("--rounds must be at least 1");
    if (quick_) {
      settings_.size = 0.01;
      settings_.rounds = settings_.rounds.value_or(1);
    }
    settings_.folder = absl::StrCat(parent_folder_, "/towline-bench-", RandomId());
    settings_.report = [this](const bench::Figure& figure) { return Report(figure); };
    CatchSignals(1);
    TOWLINE_RETURN_IF_ERROR(CreateFolder(settings_.folder));
    const absl::Cleanup remove_folder = [this] {
      std::error_code ignored;
      std::filesystem::remove_all(settings_.folder, ignored);
    };
    for (const bench::Workload& workload : workloads) {
      const absl::Status status = workload.measure(settings_);
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      if (!status.ok()) return WithContext(status, workload.name);
    }
    if (json_)
      TOWLINE_RETURN_IF_ERROR(Print(absl::StrCat("{", absl::StrJoin(fields_, ", "), "}\n")));
    return kExitOk;
  }

 private:
  absl::StatusOr<std::vector<bench::Workload>> Choose() const {
    if (scale_ && !only_.empty())
      return absl::InvalidArgumentError("give --scale or --only, not both");
    const std::vector<std::string> names = absl::StrSplit(absl::StrJoin(only_, ","), ',');
    const bench::Suite suite = scale_ ? bench::Suite::kScale : bench::Suite::kSpeed;
    std::vector<std::string> known;
    std::vector<bench::Workload> chosen;
    for (const bench::Workload& workload : bench::Workloads()) {
      known.emplace_back(workload.name);
      if (only_.empty() ? workload.suite == suite : absl::c_linear_search(names, workload.name)) {
        chosen.push_back(workload);
      }
    }
    for (const std::string& name : names) {
      if (only_.empty() || absl::c_linear_search(known, name)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("--list has no workload `", name, "`", DidYouMean(name, known)));
    }
    if (absl::c_linear_search(names, "postgres") == settings_.postgres_url.empty()) {
      return absl::InvalidArgumentError("--only postgres and --postgres URL need each other");
    }
    return chosen;
  }

  absl::Status Report(const bench::Figure& figure) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    if (!json_) return Print(LineOf(figure));
    // The keys are our own, and need no escapes.
    const auto add = [&](absl::string_view suffix, double value) {
      fields_.push_back(absl::StrFormat(R"("%s%s": %.7g)", figure.key, suffix, value));
    };
    add("", figure.value);
    if (figure.ratio.has_value()) add("_ratio", *figure.ratio);
    if (figure.ratio_range.has_value()) {
      add("_ratio_min", figure.ratio_range->min);
      add("_ratio_max", figure.ratio_range->max);
    }
    return absl::OkStatus();
  }

  bool scale_ = false;
  bool list_ = false;
  bool quick_ = false;
  bool json_ = false;
  std::vector<std::string> only_;
  std::string parent_folder_ = "/var/tmp";  // Unlike /tmp, it is seldom in memory.
  bench::Settings settings_;
  std::vector<std::string> role_;
  std::vector<std::string> fields_;
};

}  // namespace

std::unique_ptr<Subcommand> BenchSubcommand() { return std::make_unique<Bench>(); }

}  // namespace towline::cli
