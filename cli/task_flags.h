#ifndef TOWLINE_CLI_TASK_FLAGS_H_
#define TOWLINE_CLI_TASK_FLAGS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "client/options.h"
#include "towline/v1/command.pb.h"

namespace towline::cli {

// What to run and how: the flags that `map` and `submit` share.
class TaskFlags {
 public:
  void Declare(Flags& flags);

  // Whether the tasks are commands, and not calls of a named handler.
  bool is_command() const { return handler_.empty(); }

  // The handler that runs the tasks, of either kind.
  std::string handler() const;

  // The arguments after the flags.
  const std::vector<std::string>& words() const { return words_; }

  // Needs is_command(). With `literal` it has no item and no placeholders.
  absl::StatusOr<v1::Command> MakeCommand(bool literal) const;

  // The options, with the command, if there is one, as the shared packet.
  absl::StatusOr<SubmitOptions> MakeOptions(bool literal) const;

 private:
  std::string handler_;
  std::vector<std::string> words_;
  std::vector<std::string> environment_;
  std::string workdir_;
  SubmitOptions options_;
  bool durable_ = true;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_TASK_FLAGS_H_
