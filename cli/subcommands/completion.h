#ifndef TOWLINE_CLI_SUBCOMMANDS_COMPLETION_H_
#define TOWLINE_CLI_SUBCOMMANDS_COMPLETION_H_

#include <memory>
#include <vector>

#include "cli/shell/subcommand.h"

namespace towline::cli {

// `towline completion`, which prints a shell's completion for what `make_all` returns.
std::unique_ptr<Subcommand> CompletionSubcommand(
    std::vector<std::unique_ptr<Subcommand>> (*make_all)());

}  // namespace towline::cli

#endif  // TOWLINE_CLI_SUBCOMMANDS_COMPLETION_H_
