#include "cli/job/job.h"

#include <filesystem>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/shell/terminal.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/time.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

SubmitOptions ToSubmitOptions(const v1::TaskOptions& task) {
  return {
      .retries = task.retries(),
      .timeout = task.has_timeout() ? FromProto(task.timeout()) : absl::InfiniteDuration(),
      .at_most_once = task.at_most_once(),
      .priority = task.priority(),
      .required_labels = {task.required_labels().begin(), task.required_labels().end()},
      .resources = {task.resources().begin(), task.resources().end()},
      .secrets = {task.secrets().begin(), task.secrets().end()},
  };
}

std::string Digest(const JobSpec& spec, const std::optional<Packet>& shared) {
  Sha256 hash;
  const auto add = [&hash](absl::string_view part) {
    hash.Add(absl::StrCat(part.size(), ":"));
    hash.Add(part);
  };
  add(spec.handler());
  add(spec.has_fields() ? "records" : "lines");
  add(shared.has_value() ? shared->SerializeAsString() : "");
  for (const std::string& path : spec.send()) add(path);
  return hash.Finish();
}

}  // namespace

absl::StatusOr<Job> Job::Create(JobSpec spec) {
  if (spec.options().at_most_once() && spec.options().retries() > 0) {
    return absl::InvalidArgumentError("give --at-most-once or --retries, not both");
  }
  Job job(std::move(spec));
  const JobSpec& own = job.spec_;
  if (own.has_command()) {
    TOWLINE_ASSIGN_OR_RETURN(
        job.command_, CommandTasks::Create(own.command(), {own.send().begin(), own.send().end()},
                                           own.has_fields()));
  }
  return job;
}

absl::Status Job::Prepare(Blobs& blobs) {
  options_ = ToSubmitOptions(spec_.options());
  if (command_.has_value()) {
    TOWLINE_ASSIGN_OR_RETURN(options_.shared, command_->MakeShared(blobs));
  }
  spec_.set_digest(Digest(spec_, options_.shared));
  return absl::OkStatus();
}

absl::StatusOr<Input> Job::MakeInput(const CommandItem& item, uint64_t position, Blobs& blobs) {
  if (command_.has_value()) return command_->MakeInput(item, position, blobs);
  return Input(item.text);
}

absl::Status Job::ClaimReturns(const CommandItem& item, uint64_t position) {
  for (const std::string& pattern : spec_.command().returns()) {
    if (pattern.ends_with('/') || !HasPlaceholder(pattern, spec_.has_fields())) continue;
    const absl::StatusOr<std::string> path = ExpandWord(pattern, {item, position});
    if (!path.ok()) continue;  // MakeInput tells why.
    const auto digest =
        ShortSha256<sizeof(PathDigest)>(std::filesystem::path(*path).lexically_normal().string());
    if (const uint64_t owner = claims_.emplace(digest, position).first->second; owner != position) {
      return absl::InvalidArgumentError(absl::StrCat(
          "items ", owner + 1, " and ", position + 1, " would return the same path, ", *path,
          "; give each a path of its own, or end a folder that they share with /"));
    }
  }
  return absl::OkStatus();
}

std::optional<std::vector<std::string>> Job::ReturnPaths(const CommandItem* item,
                                                         uint64_t index) const {
  if (!command_.has_value() || spec_.returns_changed()) return std::nullopt;
  if (item == nullptr) return std::vector<std::string>();
  return command_->ReturnPaths(*item, index).value_or(std::vector<std::string>());
}

std::string MakeNote(JobSpec spec) {
  spec.mutable_options()->clear_secrets();
  if (spec.ByteSizeLong() > kMaxNoteBytes) {
    spec.clear_command();
    spec.clear_send();
  }
  return spec.SerializeAsString();
}

bool TakeStoredVariables(const JobSpec& stored, JobSpec& spec) {
  std::map<std::string, std::string> values;
  for (const std::string& variable : stored.command().environment()) {
    const size_t equals = variable.find('=');
    if (equals == std::string::npos) return false;
    values[variable.substr(0, equals)] = variable.substr(equals + 1);
  }
  const auto& secrets = spec.options().secrets();
  if (values.empty() || values != std::map(secrets.begin(), secrets.end())) return false;
  *spec.mutable_command()->mutable_environment() = stored.command().environment();
  spec.mutable_options()->clear_secrets();
  return true;
}

std::optional<JobSpec> ReadNote(const v1::GroupInfo& group) {
  JobSpec spec;
  if (!spec.ParseFromString(group.note()) || spec.digest().size() != Sha256::kDigestBytes) {
    return std::nullopt;
  }
  return spec;
}

std::string DescribeJob(const JobSpec& spec) {
  if (spec.handler() != kCommandHandler) return absl::StrCat("--handler ", spec.handler());
  if (!spec.has_command()) return "(a long command)";
  std::string text =
      absl::StrJoin(spec.command().argv(), " ", [](std::string* out, const auto& word) {
        // Braces need no quotes, and read better without.
        const bool plain =
            !word.empty() && word.find_first_of(" \t\n\"'$`\\|&;<>()*?") == word.npos;
        out->append(plain ? word : QuoteCommand({word}));
      });
  return spec.command().shell() ? "--shell " + text : text;
}

absl::StatusOr<LocalWorker> LocalWorkerFor(const JobSpec& spec, std::string group, uint32_t slots) {
  if (slots == 0) slots = spec.jobs();
  LocalWorker worker = {.slots = slots, .group = std::move(group)};
  const auto wanted = spec.options().resources().find(kGpuResource);
  if (wanted == spec.options().resources().end()) return worker;
  std::map<std::string, uint32_t> resources;
  TOWLINE_ASSIGN_OR_RETURN(worker.gpus, ChooseGpus(spec.gpus(), resources));
  const size_t count = worker.gpus.ids.size();
  if (count < wanted->second) {
    return absl::InvalidArgumentError(absl::StrCat(
        "each task needs ", Count(wanted->second, "GPU"), ", and this machine offers ", count,
        "; list them in --gpus or $", kGpuVariable, ", or give the --address of a cluster"));
  }
  if (slots == 0) worker.slots = static_cast<uint32_t>(count);
  return worker;
}

}  // namespace towline::cli
