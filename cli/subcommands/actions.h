// Subcommands that are followed by an action, as in `towline queue put`.

#ifndef TOWLINE_CLI_SUBCOMMANDS_ACTIONS_H_
#define TOWLINE_CLI_SUBCOMMANDS_ACTIONS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/connect/connection.h"
#include "cli/shell/flags.h"
#include "cli/shell/subcommand.h"

namespace towline::cli {

// Each action is a Subcommand with flags of its own. Those of the connection can also stand before
// the action's name.
class WithActions : public Subcommand {
 public:
  void Declare(Flags& flags) final {
    connection_.DeclareWithData(flags);
    flags.Rest(words_);
  }

  absl::StatusOr<int> Run() final {
    std::string names;
    for (const std::unique_ptr<Subcommand>& action : Actions()) {
      const char* name = action->help().name;
      if (!words_.empty() && words_[0] == name) {
        return ParseAndRun(*action, {words_.begin() + 1, words_.end()}, help().name);
      }
      absl::StrAppend(&names, names.empty() ? "" : ", ", name);
    }
    return absl::InvalidArgumentError(
        absl::StrFormat("give one of: %s (see `towline %s --help`)", names, help().name));
  }

 protected:
  // For Actions. Each is constructed from the flags of the connection.
  template <typename... Kinds>
  std::vector<std::unique_ptr<Subcommand>> Make() {
    std::vector<std::unique_ptr<Subcommand>> actions;
    (actions.push_back(std::make_unique<Kinds>(connection_)), ...);
    return actions;
  }

 private:
  ConnectionFlags connection_;
  std::vector<std::string> words_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_ACTIONS_H_
