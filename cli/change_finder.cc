#include "cli/change_finder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <set>
#include <system_error>

#include "absl/algorithm/container.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/printer.h"
#include "cli/signals.h"
#include "cli/task_items.h"
#include "common/file.h"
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
  struct stat file = {};
  if (stat(path.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) return std::nullopt;
  return absl::TimeFromTimespec(file.st_ctim);
}

// Returns where $PATH has a script of this name, or "". The system's own programs are left out: an
// upgrade of those is no change of the user's command.
std::string FindScript(const std::string& name) {
  for (const absl::string_view folder : absl::StrSplit(GetEnv("PATH"), ':', absl::SkipEmpty())) {
    std::string path = absl::StrCat(folder, "/", name);
    if (!ChangeTime(path).has_value()) continue;
    if (folder == "/usr/bin" || folder == "/usr/sbin" || folder == "/bin" || folder == "/sbin")
      break;
    const absl::StatusOr<FileDescriptor> file = OpenFile(path, O_RDONLY);
    return file.ok() && ReadAt(file->get(), 0, 2).value_or("") == "#!" ? path : "";
  }
  return "";
}

// A task that is sent files runs in a scratch folder.
std::string FolderOf(const JobSpec& spec) {
  return spec.send().empty() ? spec.command().folder() : "";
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

}  // namespace

void ListFilesOfCommand(JobSpec& spec) {
  constexpr size_t kMaxBytes = kMaxNoteBytes / 2;
  const v1::Command& command = spec.command();
  std::set<std::string> paths;
  for (const std::string& word : PathsInWords(command)) {
    const auto is_returned = [&word](const std::string& path) {
      return InnerPath(path) == InnerPath(word);
    };
    if (HasPlaceholder(word, spec.has_fields()) || absl::c_any_of(command.returns(), is_returned))
      continue;
    const std::string home = GetEnv("HOME") + "/";
    paths.insert(absl::StrReplaceAll(word, {{"~/", home}, {"$HOME/", home}, {"${HOME}/", home}}));
    if (!absl::StrContains(word, '/')) paths.insert(FindScript(word));
  }
  spec.clear_files();
  size_t bytes = 0;
  for (const std::string& path : paths) {
    std::optional<v1::FileState> file = ReadFileState(FolderOf(spec), path);
    if (!file.has_value() || (bytes += file->ByteSizeLong()) > kMaxBytes) continue;
    *spec.add_files() = *std::move(file);
  }
}

absl::StatusOr<std::optional<std::string>> ChangeFinder::FindInCommand(const JobSpec& note) {
  for (const v1::FileState& file : note.files()) {
    if (FindChange(FolderOf(job_.spec()), file) != FileChange::kChanged) continue;
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t writers, CountWriters(file.path()));
    if (writers == 0) return file.path();
  }
  return std::nullopt;
}

absl::Status ChangeFinder::Find(std::vector<KnownTask>& tasks, const JobSpec& note) {
  sends_same_paths_ = !note.send_changed();
  // A handler reports on no file. But it cannot have made a change that came after its result.
  const auto change_times = [](const KnownTask& task) {
    std::map<std::string, absl::Time> times;
    for (const std::string& path : PathsOfItem(task.item)) {
      if (const std::optional<absl::Time> time = ChangeTime(path)) times[path] = *time;
    }
    return times;
  };
  const bool is_command = job_.command() != nullptr;

  std::map<uint64_t, KnownTask*> finished;
  for (KnownTask& task : tasks) {
    if (IsUnfinished(task.info)) {
      if (is_command) TOWLINE_RETURN_IF_ERROR(CheckCommand(task, Packet()));
    } else if (is_command ||
               (task.info.index() >= note.first_watched_index() && !change_times(task).empty())) {
      finished[task.info.index()] = &task;
    }
  }
  const auto check = [&](const Result<>& result) {
    KnownTask& task = *finished.at(result.task().index());
    if (is_command) return CheckCommand(task, OutputOf(result));
    for (const auto& [path, time] : change_times(task)) {
      if (time > FromProto(result.execution().finish_time())) task.Note(FileChange::kChanged, path);
    }
    return absl::OkStatus();
  };
  for (auto next = finished.begin(); next != finished.end();) {
    WaitOptions wait = {.only_finished = true, .with_execution = !is_command, .leave_blobs = true};
    for (; next != finished.end() && wait.indices.size() < kMaxTasksPerCall; ++next) {
      wait.indices.push_back(next->first);
    }
    TOWLINE_RETURN_IF_ERROR(ForEachResult(client_.Results(group_, wait), check));
  }
  return absl::OkStatus();
}

absl::Status ChangeFinder::CheckCommand(KnownTask& task, const Packet& output) {
  if (job_.command()->sends_each()) TOWLINE_RETURN_IF_ERROR(CheckSent(task, output));
  if (!IsCommandResult(output)) return absl::OkStatus();
  TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult head, ReadResultHead(output, client_.blobs()));
  if (head.has_file_report()) TOWLINE_RETURN_IF_ERROR(CheckReport(task, head.file_report()));
  return task.change == FileChange::kChanged ? CheckReturned(task, output, head) : absl::OkStatus();
}

absl::Status ChangeFinder::CheckReport(KnownTask& task, const v1::FileReport& report) {
  const std::string folder = report.in_folder() ? job_.spec().command().folder() : "";
  std::set<std::string> absent = PathsOfItem(task.item);
  for (const v1::FileState& file : report.files()) {
    absent.erase(file.path());
    if (file.use() == v1::FileState::USE_OUTPUT) continue;
    const FileChange change = FindChange(folder, file);
    if (change == FileChange::kChanged && file.use() == v1::FileState::USE_EDITED) {
      // A file that several tasks write, such as a log, is their output.
      TOWLINE_ASSIGN_OR_RETURN(const uint64_t writers, CountWriters(file.path()));
      if (writers > 1) continue;
    }
    task.Note(change, file.path());
  }
  for (const std::string& path : absent) {
    if (!ReadFileState(folder, path).has_value()) continue;
    TOWLINE_ASSIGN_OR_RETURN(const uint64_t writers, CountWriters(path));
    if (writers == 0) task.Note(FileChange::kChanged, path);
  }
  return absl::OkStatus();
}

// The task's input has the files themselves, so it needs no report.
absl::Status ChangeFinder::CheckSent(KnownTask& task, const Packet& output) {
  const uint64_t index = task.info.index();
  const absl::StatusOr<Parcel> parcel = job_.command()->GatherInput(task.item, index);
  if (!parcel.ok()) {
    task.Note(FileChange::kUnknown, ItemLabel(task.item));
    return absl::OkStatus();
  }
  TOWLINE_ASSIGN_OR_RETURN(
      const std::vector<v1::TaskInfo> stored,
      client_.GetTasks(group_, {.indices = {index}, .with_input = true, .leave_blobs = true}));
  TOWLINE_ASSIGN_OR_RETURN(const bool same, HasSameBytes(*parcel, stored[0].input()));
  if (same) return absl::OkStatus();

  TOWLINE_ASSIGN_OR_RETURN(const Manifest now, ManifestOf(*parcel));
  TOWLINE_ASSIGN_OR_RETURN(const Manifest sent, ManifestOf(stored[0].input(), client_.blobs()));
  TOWLINE_ASSIGN_OR_RETURN(const Manifest returned, ManifestOf(output, client_.blobs()));
  for (const auto& [path, digest] : now) {
    if (Lists(sent, path, digest) || Lists(returned, path, digest)) continue;
    if (sends_same_paths_ || sent.contains(path)) task.Note(FileChange::kChanged, path);
  }
  for (const auto& [path, digest] : sent) {
    if (sends_same_paths_ && !now.contains(path)) task.Note(FileChange::kChanged, path);
  }
  return absl::OkStatus();
}

absl::Status ChangeFinder::CheckReturned(const KnownTask& task, const Packet& output,
                                         const v1::CommandResult& head) {
  const uint64_t index = task.info.index();
  std::error_code error;
  const bool returns_here = std::filesystem::equivalent(return_folder_, ".", error);
  // What the user has made of such a file goes into the next run.
  const auto is_input = [&](const std::string& path) {
    return returns_here &&
           (job_.command()->SendsWith(task.item, index, path) || InnerPath(task.path) == path);
  };
  TOWLINE_ASSIGN_OR_RETURN(const Manifest returned, ManifestOf(output, client_.blobs()));
  for (const auto& [path, digest] : returned) {
    const std::string location = (std::filesystem::path(return_folder_) / path).lexically_normal();
    const std::optional<absl::Time> time = ChangeTime(location);
    if (!time.has_value() || *time < FromProto(head.request_time()) || is_input(path)) continue;
    Parcel parcel{v1::CommandInput()};
    TOWLINE_RETURN_IF_ERROR(AddFiles(location, path, parcel));
    TOWLINE_ASSIGN_OR_RETURN(const Manifest now, ManifestOf(parcel));
    if (Lists(now, path, digest)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(NameTask(index, &task.item), " must run again, since ", task.path,
                     " has changed, but that would replace your changes to ", location,
                     "; move that file away"));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> ChangeFinder::CountWriters(const std::string& path) {
  const auto digest_of = ShortSha256<sizeof(PathDigest)>;
  if (!writers_.has_value()) {
    writers_.emplace();
    const auto count = [&](const Result<>& result) -> absl::Status {
      if (!IsCommandResult(OutputOf(result))) return absl::OkStatus();
      TOWLINE_ASSIGN_OR_RETURN(const v1::CommandResult head,
                               ReadResultHead(OutputOf(result), client_.blobs()));
      for (const v1::FileState& file : head.file_report().files()) {
        if (file.use() != v1::FileState::USE_UNSPECIFIED) ++(*writers_)[digest_of(file.path())];
      }
      return absl::OkStatus();
    };
    TOWLINE_RETURN_IF_ERROR(ForEachResult(
        client_.Results(group_, {.only_finished = true, .leave_blobs = true}), count));
  }
  const auto found = writers_->find(digest_of(path));
  return found == writers_->end() ? 0 : found->second;
}

}  // namespace towline::cli
