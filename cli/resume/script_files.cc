#include "cli/resume/script_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <filesystem>
#include <optional>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/command/file_state.h"
#include "client/command/files.h"
#include "client/command/paths.h"
#include "common/endpoint.h"
#include "common/file.h"
#include "common/limits.h"

namespace towline::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxScriptBytes = kMiB;

constexpr std::array kScriptExtensions = {".py", ".sh", ".bash", ".R",  ".r",  ".pl",
                                          ".pm", ".rb", ".js",   ".jl", ".awk"};
constexpr std::array kImportWords = {"import", "from", "require", "require_relative", "use", "-m"};

// A line with one of these may name a folder in which scripts are then looked for.
constexpr std::array kRootWords = {"cd", "PYTHONPATH", "sys.path.append", "sys.path.insert"};

bool IsFile(const std::string& folder, const std::string& path) {
  return StatFile(folder, path).kind() == v1::FileState::KIND_FILE;
}

std::string ReadStart(const fs::path& location, size_t bytes) {
  const absl::StatusOr<FileDescriptor> file = OpenFile(location, O_RDONLY | O_NONBLOCK);
  return file.ok() ? ReadAt(file->get(), 0, bytes).value_or("") : "";
}

bool HasScriptExtension(const fs::path& path) {
  return absl::c_linear_search(kScriptExtensions, path.extension().native());
}

bool IsScript(const fs::path& location) {
  return HasScriptExtension(location) || ReadStart(location, 2) == "#!";
}

// Returns where $PATH has a script of this name, or "". The system's own programs are left out: an
// upgrade of those is no change of the user's command.
std::string FindScript(const std::string& name, const std::string& search_path) {
  for (const absl::string_view folder : absl::StrSplit(search_path, ':', absl::SkipEmpty())) {
    std::string path = absl::StrCat(folder, "/", name);
    if (!IsFile(".", path)) continue;
    if (folder == "/usr/bin" || folder == "/usr/sbin" || folder == "/bin" || folder == "/sbin")
      break;
    return ReadStart(path, 2) == "#!" ? path : "";
  }
  return "";
}

absl::string_view WithoutComment(absl::string_view line) {
  char quote = '\0';
  for (size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (quote != '\0') {
      if (c == quote) quote = '\0';
    } else if (c == '"' || c == '\'') {
      quote = c;
    } else if (c == '#' && (i == 0 || absl::ascii_isblank(line[i - 1]))) {
      return line.substr(0, i);
    }
  }
  return line;
}

// Collects files, and reads the scripts among them for more. It knows no language's grammar, so it
// also finds a script that a string names. Paths are as in client/command/file_state.h.
class ScriptWalk {
 public:
  explicit ScriptWalk(std::string folder) : folder_(std::move(folder)) {}

  // For a word of the command.
  void AddNamed(const std::string& path) {
    if (!IsFile(folder_, path) || !seen_.insert(fs::path(path).lexically_normal()).second) return;
    found_.push_back(path);
    const fs::path location = folder_ / fs::path(path);
    if (!IsScript(location)) return;
    AddRoot(fs::path(path).parent_path());
    std::error_code ignored;
    if (fs::is_symlink(location, ignored)) AddRoot(fs::canonical(location, ignored).parent_path());
  }

  void AddRoot(const fs::path& root) {
    if (StatFile(folder_, root).kind() == v1::FileState::KIND_FOLDER) roots_.insert(root);
  }

  // For code in the command itself, as after `python -c`.
  void AddImports(absl::string_view code) { Read(code, "", /*only_imports=*/true); }

  // Those of the command come first.
  std::optional<std::string> Next() {
    if (found_.empty()) return std::nullopt;
    std::string path = std::move(found_.front());
    found_.pop_front();
    if (const fs::path location = folder_ / fs::path(path); IsScript(location)) {
      Read(ReadStart(location, kMaxScriptBytes), path, /*only_imports=*/false);
    }
    return path;
  }

 private:
  void Read(absl::string_view code, const fs::path& script, bool only_imports) {
    // A shell script has no modules, but may run one.
    const bool is_shell = !script.has_extension() || script.native().ends_with("sh");
    const std::string extension = is_shell ? ".py" : script.extension();
    const fs::path beside = script.parent_path();
    std::set<fs::path> packages;
    if (IsFile(folder_, beside / "__init__.py")) packages.insert(beside);
    std::set<std::string> names;
    for (const absl::string_view line : absl::StrSplit(code, '\n')) {
      const std::vector<std::string> words = absl::StrSplit(
          WithoutComment(line), absl::ByAnyChar(" \t\r\"'`,;=<>|&(){}[]"), absl::SkipEmpty());
      if (absl::c_find_first_of(words, kRootWords) != words.end()) {
        for (const std::string& word : words) {
          AddRoot(word);
          AddRoot((beside / word).lexically_normal());
        }
      }
      std::set<fs::path> roots = roots_;
      roots.insert(beside);
      const bool imports = absl::c_find_first_of(words, kImportWords) != words.end();
      for (const std::string& word : words) {
        names.insert(word);
        if (!only_imports) AddIfScript(roots, word);
        if (imports) AddModule(roots, script, word, extension, packages);
      }
    }
    for (const fs::path& package : packages) AddMembers(package, names, extension);
  }

  // In "$HERE/lib.sh", the variable may stand for any of `roots`.
  void AddIfScript(const std::set<fs::path>& roots, absl::string_view word) {
    if (absl::StartsWith(word, "$")) word.remove_prefix(word.find('/') + 1);
    const fs::path path = std::string(word);
    if (path.is_absolute() && HasScriptExtension(path)) Add(path);
    if (!absl::StrContains(word, '/') && !path.has_extension()) return;
    for (const fs::path& root : roots) Add(root / path.relative_path());
  }

  // `name` is as in "a.b", "A::B", "./a/b" or "..a".
  void AddModule(std::set<fs::path> roots, const fs::path& script, const std::string& name,
                 const std::string& extension, std::set<fs::path>& packages) {
    if (name.starts_with("..")) roots = {script.parent_path() / ".."};
    for (fs::path path : roots) {
      for (const auto& part : absl::StrSplit(name, absl::ByAnyChar("./:"), absl::SkipEmpty())) {
        path /= std::string(part);
        Add(path.native() + extension);
        if (StatFile(folder_, path).kind() != v1::FileState::KIND_FOLDER) break;
        Add(path / "__init__.py");
        packages.insert(path);
      }
    }
  }

  // For `from PACKAGE import (NAME, ...)`.
  void AddMembers(const fs::path& package, const std::set<std::string>& names,
                  const std::string& extension) {
    std::error_code error;
    std::set<fs::path> members;
    for (fs::directory_iterator entry(folder_ / package, error); !error && entry != end(entry);
         entry.increment(error)) {
      if (names.contains(entry->path().stem())) members.insert(package / entry->path().stem());
    }
    for (const fs::path& member : members) {
      Add(member.native() + extension);
      Add(member / "__init__.py");
    }
  }

  void Add(const fs::path& path) {
    const std::string normal = path.lexically_normal();
    if (seen_.insert(normal).second && IsFile(folder_, normal) &&
        IsScript(folder_ / fs::path(normal))) {
      found_.push_back(normal);
    }
  }

  const std::string folder_;
  std::set<fs::path> roots_ = {""};  // Where a script looks for its modules.
  std::set<std::string> seen_;
  std::deque<std::string> found_;
};

}  // namespace

// A task that is sent files runs in a scratch folder.
std::string FolderOf(const JobSpec& spec) {
  return spec.send().empty() ? spec.command().folder() : "";
}

bool IsProgram(const std::string& folder, const std::string& path) {
  const fs::path location = fs::path(folder) / path;
  return access(location.c_str(), X_OK) == 0 || IsScript(location);
}

bool ListFilesOfCommand(JobSpec& spec) {
  const v1::Command& command = spec.command();
  const auto& variables = spec.options().secrets();
  const auto variable = [&variables](const char* name) {
    return variables.contains(name) ? variables.at(name) : GetEnv(name);
  };
  const std::string search_path = variable("PATH");
  ScriptWalk walk(FolderOf(spec));
  for (const auto& root : absl::StrSplit(variable("PYTHONPATH"), ':', absl::SkipEmpty())) {
    walk.AddRoot(std::string(root));
  }
  const CommandPaths named = CommandPaths::Of(command);
  for (const std::string& word : named.words) {
    const auto is_returned = [&word](const std::string& path) {
      return InnerPath(path) == InnerPath(word);
    };
    if (HasPlaceholder(word, spec.has_fields()) || absl::c_any_of(command.returns(), is_returned))
      continue;
    walk.AddNamed(word);
    if (!absl::StrContains(word, '/')) walk.AddNamed(FindScript(word, search_path));
  }
  walk.AddImports(absl::StrJoin(command.argv(), "\n"));

  spec.clear_files();
  spec.clear_common_folders();
  size_t bytes = 0;
  FolderCache cache;
  for (const v1::FileState& state : named.CommonFolders(FolderOf(spec), spec.has_fields())) {
    JobSpec::CommonFolder common;
    common.set_path(state.path());
    common.set_digest(DigestOfVisible(FolderOf(spec), state, cache));
    bytes += common.ByteSizeLong();
    if (bytes > kMaxNoteBytes / 2) return false;
    *spec.add_common_folders() = std::move(common);
  }
  while (const std::optional<std::string> path = walk.Next()) {
    std::optional<v1::FileState> file = ReadFileState(FolderOf(spec), *path);
    if (!file.has_value()) continue;
    bytes += file->ByteSizeLong();
    if (bytes > kMaxNoteBytes / 2) return false;
    *spec.add_files() = *std::move(file);
  }
  return true;
}

}  // namespace towline::cli
