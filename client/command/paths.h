// Finds the texts in a command and its item that could be paths.

#ifndef TOWLINE_CLIENT_COMMAND_PATHS_H_
#define TOWLINE_CLIENT_COMMAND_PATHS_H_

#include <set>
#include <string>
#include <vector>

#include "client/command/command_line.h"
#include "towline/v1/command.pb.h"

namespace towline {

// Its fields' values, or else the item itself.
std::set<std::string> PathsOfItem(const CommandItem& item);

// A command's words, and the words of scripts within them, with their placeholders. A leading "~"
// or "$HOME" is this process's, and a word after `cd` is also taken from that folder.
struct CommandPaths {
  static CommandPaths Of(const v1::Command& command);

  // The folders and patterns that it names for every item, as in `--model weights`, but none that
  // it only enters, or that is everybody's as /tmp is. `folder` is as in file_state.h.
  std::vector<v1::FileState> CommonFolders(const std::string& folder, bool has_fields) const;

  std::set<std::string> words;
  std::set<std::string> targets;  // Of `>`.
  std::set<std::string> entered;  // By `cd`. They are among `words` too.
  std::set<std::string>
      patterns;  // The words whose wildcards a shell, or maybe the program, expands.
};

// What those of `words` that have a placeholder come to.
std::set<std::string> ExpandPaths(const std::set<std::string>& words, const Bindings& bindings);

// The same for `patterns`. Wildcards in the item stay text.
std::set<std::string> ExpandPatterns(const std::set<std::string>& patterns,
                                     const Bindings& bindings);

}  // namespace towline

#endif  // TOWLINE_CLIENT_COMMAND_PATHS_H_
