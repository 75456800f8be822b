// Tells whether the files that a command names have changed. FileReport in
// towline/v1/command.proto is the specification.

#ifndef TOWLINE_WORKER_COMMAND_WATCH_H_
#define TOWLINE_WORKER_COMMAND_WATCH_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "towline/v1/command.pb.h"
#include "worker/command_line.h"

namespace towline {

// The texts of an item that could be paths: its fields' values, or else the item itself.
std::set<std::string> PathsOfItem(const CommandItem& item);

// The texts in a command that could be paths of its inputs, with their placeholders: its words, and
// the words of scripts within them. Targets of `>` are left out.
std::set<std::string> PathsInWords(const v1::Command& command);

// In the next three, a relative path starts from `folder`. With "" it leads nowhere.

// How the file at `path` is now. Nothing if there is none, or it is a folder.
std::optional<v1::FileState> ReadFileState(const std::string& folder, const std::string& path);

enum class FileChange : uint8_t {
  kNone,
  kUnknown,  // It is gone, or on another machine, or a folder with too many entries.
  kChanged,
};

// What has become of a file since it had `state`, maybe as another machine saw it. A small file
// that was only touched or copied has not changed.
FileChange FindChange(const std::string& folder, const v1::FileState& state);

// Looks at a task's files before its program runs, and again afterwards.
class FileWatch {
 public:
  // `returns` is from ExpandReturns.
  FileWatch(const v1::Command& command, const Bindings& bindings,
            const std::vector<std::string>& returns, std::string folder);

  // Sets `file_report`, if the command wants one.
  void Report(v1::CommandResult& result) const;

 private:
  // What a path was found in.
  enum class Source : uint8_t { kItem, kWordWithPlaceholder, kPlainWord, kReturns };

  struct Watched {
    Source source;
    v1::FileState before;
  };

  // Nothing if the file is left out of the report.
  static std::optional<v1::FileState::Use> UseOf(const Watched& file, bool untouched);

  const bool wanted_;
  const std::string folder_;
  std::vector<Watched> watched_;
};

}  // namespace towline

#endif  // TOWLINE_WORKER_COMMAND_WATCH_H_
