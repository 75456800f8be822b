#include "cli/resume/change_finder.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/job/task_items.h"
#include "cli/output/printer.h"
#include "cli/resume/script_files.h"
#include "cli/shell/signals.h"
#include "common/limits.h"
#include "common/sha256.h"
#include "common/status.h"
#include "common/time.h"

namespace towline::cli {
namespace {

// The SHA-256 of each file in a message, by its path.
using Manifest = std::map<std::string, std::string>;

absl::StatusOr<Manifest> ReadManifest(ByteSource source, google::protobuf::MessageLite& head,
                                      bool has_streams) {
  Manifest manifest;
  std::string path;
  Sha256 hash;
  const auto end_file = [&] {
    if (!path.empty()) manifest[path] = std::exchange(hash, Sha256()).Finish();
  };
  ParcelReader::Sinks sinks = {.on_file = [&](const v1::FilePiece& piece) {
    if (!piece.path().empty()) {
      end_file();
      path = piece.is_folder() ? "" : piece.path();
    }
    hash.Add(piece.data());
    return absl::OkStatus();
  }};
  if (has_streams) {
    sinks.on_stdout = sinks.on_stderr = [](absl::string_view) { return absl::OkStatus(); };
  }
  TOWLINE_RETURN_IF_ERROR(ReadParcel(source, head, std::move(sinks)));
  end_file();
  return manifest;
}

absl::Status ReadAll(const Parcel& parcel, Blobs::Sink sink) {
  for (uint64_t offset = 0; offset < parcel.size_bytes(); offset += kFilePieceBytes) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    TOWLINE_ASSIGN_OR_RETURN(const std::string piece, parcel.Read(offset, kFilePieceBytes));
    TOWLINE_RETURN_IF_ERROR(sink(piece));
  }
  return absl::OkStatus();
}

// `parcel` is a CommandInput.
absl::StatusOr<Manifest> ManifestOf(const Parcel& parcel) {
  v1::CommandInput head;
  return ReadManifest([&](Blobs::Sink sink) { return ReadAll(parcel, sink); }, head,
                      /*has_streams=*/false);
}

// Empty for a packet that is neither a CommandInput nor a CommandResult.
absl::StatusOr<Manifest> ManifestOf(const Packet& packet, Blobs& blobs) {
  const auto source = [&](Blobs::Sink sink) { return ReadData(packet, blobs, sink); };
  if (v1::CommandInput head; IsCommandInput(packet))
    return ReadManifest(source, head, /*has_streams=*/false);
  if (v1::CommandResult head; IsCommandResult(packet))
    return ReadManifest(source, head, /*has_streams=*/true);
  return Manifest();
}

// It fetches no blob.
absl::StatusOr<bool> HasSameBytes(const Parcel& parcel, const Packet& packet) {
  const uint64_t size = packet.has_blob() ? packet.blob().size_bytes() : packet.data().size();
  if (size != parcel.size_bytes()) return false;
  if (!packet.has_blob()) {
    TOWLINE_ASSIGN_OR_RETURN(const std::string bytes, parcel.Read(0, size));
    return bytes == packet.data();
  }
  Sha256 hash;
  TOWLINE_RETURN_IF_ERROR(ReadAll(parcel, [&hash](absl::string_view piece) {
    hash.Add(piece);
    return absl::OkStatus();
  }));
  return hash.Finish() == packet.blob().sha256();
}

bool Lists(const Manifest& manifest, const std::string& path, const std::string& digest) {
  const auto found = manifest.find(path);
  return found != manifest.end() && found->second == digest;
}

// When the regular file at `path` last changed in any way.
std::optional<absl::Time> ChangeTime(const std::string& path) {
  const v1::FileState file = StatFile(".", path);
  if (file.kind() != v1::FileState::KIND_FILE) return std::nullopt;
  return absl::FromUnixNanos(file.change_nanos());
}

bool IsWorkingFolder(const std::string& folder) {
  std::error_code ignored;
  return std::filesystem::equivalent(folder, ".", ignored);
}

absl::Status ForEachResult(ResultStream<> results,
                           absl::FunctionRef<absl::Status(const Result<>&)> visit) {
  while (true) {
    TOWLINE_RETURN_IF_ERROR(CheckSignal());
    TOWLINE_ASSIGN_OR_RETURN(const std::optional<Result<>> result, results.Next());
    if (!result.has_value()) return absl::OkStatus();
    TOWLINE_RETURN_IF_ERROR(visit(*result));
  }
}

using TasksByIndex = std::map<uint64_t, KnownTask*>;

absl::Status ForEachResultOf(Client& client, const GroupRef& group, const TasksByIndex& tasks,
                             absl::FunctionRef<absl::Status(KnownTask&, const Result<>&)> visit) {
  if (tasks.empty()) return absl::OkStatus();
  WaitOptions wait = {.only_finished = true, .with_execution = true, .leave_blobs = true};
  for (const auto& [index, task] : tasks) wait.indices.push_back(index);
  return ForEachResult(client.Results(group, wait), [&](const Result<>& result) {
    return visit(*tasks.at(result.task().index()), result);
  });
}

}  // namespace

ChangeFinder::ChangeFinder(Client& client, const Job& job, uint64_t group_id,
                           std::string return_folder, bool doubts_are_changes)
    : client_(client),
      job_(job),
      group_(GroupRef::Id(group_id)),
      return_folder_(std::move(return_folder)),
      returns_here_(IsWorkingFolder(return_folder_)),
      doubts_are_changes_(doubts_are_changes),
      guard_(return_folder_),
      paths_(CommandPaths::Of(job.spec().command())) {}

absl::StatusOr<std::optional<std::string>> ChangeFinder::FindInCommand(const JobSpec& note) {
  const std::string folder = FolderOf(job_.spec());
  for (const v1::FileState& file : note.files()) {
    if (FindChange(folder, file, *folder_digests_) != FileChange::kChanged) continue;
    if (IsProgram(folder, file.path())) return file.path();
    // The user's edit is also reported, by the tasks that were running. They all saw one state.
    TOWLINE_ASSIGN_OR_RETURN(const Writers writers, WritersOf(file.path()));
    if (writers.left_it_differently && writers.count > reports_ / 2) continue;
    const v1::FileState now = StatFile(folder, file.path());
    const bool is_as_left = writers.count > 0 && now.size_bytes() == writers.size_bytes &&
                            now.modify_nanos() == writers.modify_nanos;
    if (!is_as_left) return file.path();
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<std::string>> ChangeFinder::FindNewOrGone(const JobSpec& old,
                                                                       const JobSpec& now) {
  std::map<std::string, int> counts;
  for (const JobSpec* spec : {&old, &now}) {
    for (const v1::FileState& file : spec->files()) ++counts[file.path()];
  }
  for (const auto& [path, count] : counts) {
    if (count > 1) continue;
    TOWLINE_ASSIGN_OR_RETURN(const Writers writers, WritersOf(path));
    if (writers.count == 0) return path;
  }
  return std::nullopt;
}

absl::StatusOr<bool> ChangeFinder::ReviewCommonFolders(const JobSpec& old, bool forgives,
                                                       JobSpec& note) {
  bool differs = false;
  for (JobSpec::CommonFolder& common : *note.mutable_common_folders()) {
    const auto was =
        std::ranges::find(old.common_folders(), common.path(), &JobSpec::CommonFolder::path);
    if (was == old.common_folders().end()) continue;  // A task has made it.
    common.set_since_nanos(forgives ? 0 : was->since_nanos());
    differs |= common.since_nanos() != was->since_nanos();
    if (common.digest() == was->digest()) continue;
    TOWLINE_RETURN_IF_ERROR(ReadReports());
    // A change that only one of several has seen may be the user's.
    const Listers listers = listers_[common.path()];
    if (listers.writers > 1 || (listers.writers == 1 && listers.count == 1)) continue;
    if (!forgives) common.set_since_nanos(absl::GetCurrentTimeNanos());
    differs = true;
  }
  common_folders_ = note.common_folders();
  return differs;
}

absl::Status ChangeFinder::Find(std::vector<KnownTask>& tasks, const JobSpec& note) {
  constexpr size_t kInputsPerCall = 64;  // Each can have 1 MiB of files.
  sends_same_paths_ = !note.send_changed();
  const CommandTasks* command = job_.command();
  const size_t step =
      command != nullptr && command->sends_each() ? kInputsPerCall : kMaxTasksPerCall;
  for (size_t first = 0; first < tasks.size(); first += step) {
    const absl::Span<KnownTask> some = absl::MakeSpan(tasks).subspan(first, step);
    TOWLINE_RETURN_IF_ERROR(command != nullptr ? FindForCommand(some, note.first_watched_index())
                                               : FindForHandler(some, note.first_watched_index()));
  }
  return absl::OkStatus();
}

// A handler reports on no file. But it cannot have made a change that came after its result.
absl::Status ChangeFinder::FindForHandler(absl::Span<KnownTask> tasks,
                                          uint64_t first_watched_index) {
  const auto is_file = [](const std::string& path) { return ChangeTime(path).has_value(); };
  TasksByIndex finished;
  for (KnownTask& task : tasks) {
    if (IsUnfinished(task.info) || task.info.index() < first_watched_index) continue;
    if (absl::c_any_of(PathsOfItem(task.item), is_file)) finished[task.info.index()] = &task;
  }
  return ForEachResultOf(client_, group_, finished, [](KnownTask& task, const Result<>& result) {
    for (const std::string& path : PathsOfItem(task.item)) {
      if (ChangeTime(path) > FromProto(result.execution().finish_time())) {
        task.Note(FileChange::kChanged, path);
      }
    }
    return absl::OkStatus();
  });
}

absl::Status ChangeFinder::FindForCommand(absl::Span<KnownTask> tasks,
                                          uint64_t first_watched_index) {
  absl::flat_hash_map<uint64_t, Packet> inputs;
  if (job_.command()->sends_each()) {
    TaskQuery query = {.with_input = true, .leave_blobs = true};
    for (const KnownTask& task : tasks) query.indices.push_back(task.info.index());
    TOWLINE_ASSIGN_OR_RETURN(std::vector<v1::TaskInfo> stored, client_.GetTasks(group_, query));
    for (v1::TaskInfo& task : stored) inputs[task.index()] = std::move(*task.mutable_input());
  }
  const auto check_one = [&](KnownTask& task, const Packet& output) -> absl::Status {
    Check check = {task, output};
    const uint64_t index = task.info.index();
    if (inputs.contains(index)) TOWLINE_RETURN_IF_ERROR(CheckSent(check, inputs[index]));
    if (!IsCommandResult(output)) return absl::OkStatus();
    TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult head, ReadResultHead(output, client_.blobs()));
    if (head.has_file_report()) {
      TOWLINE_RETURN_IF_ERROR(CheckReport(check, head.file_report()));
    } else if (index >= first_watched_index) {
      task.Note(FileChange::kUnknown, ItemLabel(task.item));  // Its worker makes no reports.
    }
    if (doubts_are_changes_ && !task.doubtful_path.empty()) {
      task.Note(FileChange::kChanged, task.doubtful_path);
      check.changed_inputs.insert(InnerPath(task.doubtful_path).value_or(""));
    }
    // In the user's folder, the program itself would replace the files.
    const bool may_replace =
        task.change == FileChange::kChanged || (task.is_retried && head.file_report().in_folder());
    return may_replace ? CheckReturned(check, head) : absl::OkStatus();
  };

  TasksByIndex finished;
  for (KnownTask& task : tasks) {
    if (IsUnfinished(task.info)) {
      TOWLINE_RETURN_IF_ERROR(check_one(task, Packet()));
    } else {
      finished[task.info.index()] = &task;
    }
  }
  return ForEachResultOf(client_, group_, finished, [&](KnownTask& task, const Result<>& result) {
    return check_one(task, OutputOf(result));
  });
}

// The task's input has the files themselves, so it needs no report.
absl::Status ChangeFinder::CheckSent(Check& check, const Packet& input) {
  KnownTask& task = check.task;
  const uint64_t index = task.info.index();
  const absl::StatusOr<Parcel> parcel = job_.command()->GatherInput(task.item, index);
  if (!parcel.ok()) {
    task.Note(FileChange::kUnknown, ItemLabel(task.item));
    return absl::OkStatus();
  }
  TOWLINE_ASSIGN_OR_RETURN(const bool same, HasSameBytes(*parcel, input));
  if (same) return absl::OkStatus();

  TOWLINE_ASSIGN_OR_RETURN(const Manifest now, ManifestOf(*parcel));
  TOWLINE_ASSIGN_OR_RETURN(const Manifest sent, ManifestOf(input, client_.blobs()));
  TOWLINE_ASSIGN_OR_RETURN(const Manifest returned, ManifestOf(check.output, client_.blobs()));
  const auto note_change = [&](const std::string& path) {
    const bool is_output =
        returns_here_ && returned.contains(path) &&
        !(sent.contains(path) && job_.command()->GoesThereAndBack(task.item, index, path));
    if (is_output) return;
    task.Note(FileChange::kChanged, path);
    check.changed_inputs.insert(path);
  };
  for (const auto& [path, digest] : now) {
    if (Lists(sent, path, digest) || Lists(returned, path, digest)) continue;
    if (sends_same_paths_ || sent.contains(path)) note_change(path);
  }
  for (const auto& [path, digest] : sent) {
    if (sends_same_paths_ && !now.contains(path)) note_change(path);
  }
  return absl::OkStatus();
}

absl::Status ChangeFinder::CheckReport(Check& check, const v1::FileReport& report) {
  KnownTask& task = check.task;
  const std::string folder = report.in_folder() ? job_.spec().command().folder() : "";
  for (const v1::FileState& file : report.files()) {
    TOWLINE_RETURN_IF_ERROR(CheckFile(check, folder, file));
  }
  CheckCommonFolders(task, report);
  // Another machine may never have had what is here.
  if (!report.in_folder()) return absl::OkStatus();
  const std::set<std::string> of_item = PathsOfItem(task.item);
  std::set<std::string> absent = ExpandPaths(paths_.words, {task.item, task.info.index()});
  absent.insert(of_item.begin(), of_item.end());
  for (const v1::FileState& file : report.files()) absent.erase(file.path());
  for (const std::string& path : absent) {
    if (StatFile(folder, path).kind() == v1::FileState::KIND_UNSPECIFIED) continue;
    TOWLINE_ASSIGN_OR_RETURN(const Writers writers, WritersOf(path));
    if (writers.count > 0) continue;
    if (of_item.contains(path) && task.item.fields.size() <= 1) {
      task.Note(FileChange::kChanged, path);
    } else {
      task.doubtful_path = path;
    }
  }
  return absl::OkStatus();
}

void ChangeFinder::CheckCommonFolders(KnownTask& task, const v1::FileReport& report) const {
  const auto as_folder = [](const std::string& path) {
    return (std::filesystem::path(path) / "").lexically_normal().native();
  };
  for (const JobSpec::CommonFolder& common : common_folders_) {
    const bool may_differ = report.end_nanos() < common.since_nanos();
    if (!may_differ && !common.digest().empty()) continue;
    if (!report.in_folder() && !common.path().starts_with('/')) continue;
    // Then it only tells where the task's own files are.
    const auto lies_inside = [&](const v1::FileState& file) {
      return as_folder(file.path()).starts_with(as_folder(common.path()));
    };
    if (absl::c_any_of(report.files(), lies_inside)) continue;
    if (may_differ) {
      task.doubtful_path = common.path();
    } else {
      task.Note(FileChange::kUnknown, common.path());
    }
  }
}

absl::Status ChangeFinder::CheckFile(Check& check, const std::string& folder,
                                     const v1::FileState& file) {
  if (file.use() == v1::FileState::USE_OUTPUT) return absl::OkStatus();
  const bool is_workplace = file.use() == v1::FileState::USE_WORKPLACE;
  std::map<std::string, FileChange> news;
  const auto look_at = [&](const v1::FileState& state) {
    const FileChange change = FindChange(folder, state, *folder_digests_);
    if (change != FileChange::kNone) news[state.path()] = change;
  };
  if (!is_workplace) look_at(file);
  if (!is_workplace && news.empty()) return absl::OkStatus();

  if (file.use() != v1::FileState::USE_UNSPECIFIED) {
    // What several tasks write, such as a log or a folder of results, is their output.
    TOWLINE_ASSIGN_OR_RETURN(const Writers writers, WritersOf(file.path()));
    if (writers.count > 1) return absl::OkStatus();
  }
  for (const v1::FileState& input : file.inputs()) look_at(input);
  if (file.lacks_inputs()) {
    news[file.path()] = FileChange::kUnknown;
  } else if (is_workplace && news.empty() &&
             FolderListing::Read(folder, file, *folder_digests_).DigestOfPaths() != file.digest()) {
    check.task.doubtful_path = file.path();
  }
  for (const auto& [path, change] : news) {
    if (file.use() != v1::FileState::USE_REWRITTEN) {
      check.task.Note(change, path);
      check.changed_inputs.insert(InnerPath(path).value_or(path));
    } else if (change == FileChange::kChanged) {
      check.task.doubtful_path = path;
    }
  }
  return absl::OkStatus();
}

absl::Status ChangeFinder::CheckReturned(const Check& check, const v1::CommandResult& head) {
  const KnownTask& task = check.task;
  const uint64_t index = task.info.index();
  TOWLINE_ASSIGN_OR_RETURN(Manifest returned, ManifestOf(check.output, client_.blobs()));
  if (task.info.state() != v1::TASK_STATE_SUCCEEDED) {
    // It has returned nothing, but may have written these where it ran.
    const auto paths = job_.command()->ReturnPaths(task.item, index);
    for (const std::string& path : paths.value_or(std::vector<std::string>())) returned[path] = "";
  }
  for (const auto& [path, digest] : returned) {
    // What the user has made of an input goes into the next run.
    if (returns_here_ && check.changed_inputs.contains(path)) continue;
    const std::string location = (std::filesystem::path(return_folder_) / path).lexically_normal();
    const v1::FileState there = StatFile(return_folder_, path);
    const auto left_it_so = [&there](const v1::FileState& file) {
      return InnerPath(file.path()) == there.path() && SameStat(file, there);
    };
    if (there.kind() != v1::FileState::KIND_FILE ||
        absl::c_any_of(head.file_report().files(), left_it_so) ||
        guard_.Predates(path, absl::FromUnixNanos(there.change_nanos()), head)) {
      continue;
    }
    Parcel parcel{v1::CommandInput()};
    TOWLINE_RETURN_IF_ERROR(AddFiles(location, path, parcel));
    TOWLINE_ASSIGN_OR_RETURN(const Manifest now, ManifestOf(parcel));
    if (Lists(now, path, digest)) continue;
    const std::string why =
        task.change == FileChange::kChanged ? ", since " + task.path + " has changed" : "";
    return absl::InvalidArgumentError(absl::StrCat(NameTask(index, &task.item), " must run again",
                                                   why, ", but that would replace your changes to ",
                                                   location, "; move that file away"));
  }
  return absl::OkStatus();
}

absl::Status ChangeFinder::ReadReports() {
  if (writers_.has_value()) return absl::OkStatus();
  writers_.emplace();
  const auto count = [&](const Result<>& result) -> absl::Status {
    if (!IsCommandResult(OutputOf(result))) return absl::OkStatus();
    TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult head,
                             ReadResultHead(OutputOf(result), client_.blobs()));
    if (!head.has_file_report()) return absl::OkStatus();
    ++reports_;
    for (const v1::FileState& common : head.file_report().common_folders()) {
      Listers& listers = listers_[common.path()];
      ++listers.count;
      if (common.use() == v1::FileState::USE_OUTPUT) ++listers.writers;
    }
    for (const v1::FileState& file : head.file_report().files()) {
      if (file.use() == v1::FileState::USE_UNSPECIFIED) continue;
      Writers& writers = (*writers_)[ShortSha256<sizeof(PathDigest)>(file.path())];
      const auto seen = std::pair(file.modify_nanos(), file.size_bytes());
      const auto latest = std::pair(writers.modify_nanos, writers.size_bytes);
      if (writers.count++ > 0 && seen != latest) writers.left_it_differently = true;
      std::tie(writers.modify_nanos, writers.size_bytes) = std::max(seen, latest);
    }
    return absl::OkStatus();
  };
  return ForEachResult(client_.Results(group_, {.only_finished = true, .leave_blobs = true}),
                       count);
}

absl::StatusOr<ChangeFinder::Writers> ChangeFinder::WritersOf(const std::string& path) {
  TOWLINE_RETURN_IF_ERROR(ReadReports());
  const auto found = writers_->find(ShortSha256<sizeof(PathDigest)>(path));
  return found == writers_->end() ? Writers() : found->second;
}

}  // namespace towline::cli
