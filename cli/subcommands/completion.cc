// Completion for bash and zsh, made from the flags that the subcommands declare.

#include "cli/subcommands/completion.h"

#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/shell/flags.h"
#include "cli/shell/terminal.h"
#include "common/status.h"

namespace towline::cli {
namespace {

using Subcommands = std::vector<std::unique_ptr<Subcommand>>;

// The program, a subcommand or an action.
struct Node {
  std::string path;  // "towline_queue_put".
  std::vector<Flags::Flag> flags;
  std::vector<Help> children;
  bool takes_command = false;
};

// NOLINTNEXTLINE(misc-no-recursion): actions have no actions.
void Collect(Node node, const Subcommands& children, std::vector<Node>& nodes) {
  for (const std::unique_ptr<Subcommand>& child : children) {
    Flags flags;
    child->Declare(flags);
    const Help help = child->help();
    node.children.push_back(help);
    Collect({.path = absl::StrCat(node.path, "_", help.name),
             .flags = flags.list(),
             .takes_command = absl::StrContains(help.arguments, "COMMAND")},
            child->Actions(), nodes);
  }
  node.flags.push_back({.kind = Flags::Kind::kSwitch, .names = "--help", .help = "List the flags"});
  nodes.push_back(std::move(node));
}

std::string Quote(absl::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

bool IsFile(const std::string& name) { return name == "PATH" || name == "FILE" || name == "SPEC"; }

constexpr char kBash[] = R"sh(
_towline() {
  local flags valued files folders children operand
  local node=towline word i current=${COMP_WORDS[COMP_CWORD]} flag=
  _towline_node $node
  for ((i = 1; i < COMP_CWORD; i++)); do
    word=${COMP_WORDS[i]}
    if [[ $word == [=:] ]]; then
      # Bash has cut a flag's value apart here.
      flag=${flag:-$word}
    elif [[ $flag ]]; then
      flag=
    elif [[ " $valued " == *" $word "* ]]; then
      flag=$word
    elif [[ " $children " == *" $word "* ]]; then
      node+=_$word
      _towline_node "$node"
    elif [[ $operand == command && ($word == -- || $word != -*) ]]; then
      flags=
      [[ $word == -- ]] && ((i + 1 == COMP_CWORD)) || operand=file
      break
    fi
  done
  [[ $current == = ]] && current=

  local options=()
  if [[ $flag ]]; then
    [[ " $files " == *" $flag "* ]] && options=(-f)
    [[ " $folders " == *" $flag "* ]] && options=(-d)
  elif [[ $flags && $current == -* ]]; then
    options=(-W "$flags")
  elif [[ $children ]]; then
    options=(-W "$children")
  elif [[ $operand ]]; then
    options=(-A "$operand")
  fi
  COMPREPLY=()
  ((${#options[@]} > 0)) || return 0
  [[ ${options[0]} == -W ]] || compopt -o filenames
  mapfile -t COMPREPLY < <(compgen "${options[@]}" -- "$current")
}

complete -F _towline towline
)sh";

std::string Bash(const std::vector<Node>& nodes) {
  std::string script = "# Made by `towline completion bash`.\n\n_towline_node() {\n  case $1 in\n";
  for (const Node& node : nodes) {
    std::string flags;
    std::string valued;
    std::string files;
    std::string folders;
    std::string operand = node.takes_command ? "command" : "";
    for (const Flags::Flag& flag : node.flags) {
      if (IsFile(flag.names)) operand = "file";
      for (const std::string& name : flag.Spellings()) {
        absl::StrAppend(&flags, " ", name);
        if (flag.kind == Flags::Kind::kValue) absl::StrAppend(&valued, " ", name);
        if (IsFile(flag.value_name)) absl::StrAppend(&files, " ", name);
        if (flag.value_name == "DIR") absl::StrAppend(&folders, " ", name);
      }
    }
    std::string children;
    for (const Help& child : node.children) absl::StrAppend(&children, " ", child.name);
    absl::StrAppend(&script, "    ", node.path, ")\n      flags=", Quote(flags),
                    "\n      valued=", Quote(valued), "\n      files=", Quote(files),
                    " folders=", Quote(folders), "\n      children=", Quote(children),
                    " operand=", Quote(operand), " ;;\n");
  }
  return absl::StrCat(script, "  esac\n}\n", kBash);
}

// The specifications of a flag, for zsh's _arguments.
std::vector<std::string> ZshSpecs(const Flags::Flag& flag) {
  const auto escape = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {":", "\\:"}});
  };
  const std::vector<std::string> names = flag.Spellings();
  const std::string& value = names.empty() ? flag.names : flag.value_name;
  const std::string argument = absl::StrCat(":", escape(value), ":",
                                            IsFile(value)    ? "_files"
                                            : value == "DIR" ? "_files -/"
                                                             : " ");
  if (names.empty()) return {argument};
  std::vector<std::string> specs;
  for (const std::string& name : names) {
    const std::string help = absl::StrCat("[", escape(flag.help), "]");
    specs.push_back(flag.kind == Flags::Kind::kSwitch
                        ? name + help
                        : absl::StrCat("*", name, name.size() == 2 ? "+" : "=", help, argument));
  }
  return specs;
}

constexpr char kZsh[] = R"sh(
_towline_command() {
  if [[ $words[1] == -- ]] && ((CURRENT > 1)); then
    shift words
    ((CURRENT--))
  fi
  _normal
}

if [[ $funcstack[1] == _towline ]]; then
  _towline "$@"
else
  compdef _towline towline
fi
)sh";

std::string Zsh(const std::vector<Node>& nodes) {
  std::string script = "#compdef towline\n# Made by `towline completion zsh`.\n";
  for (const Node& node : nodes) {
    std::vector<std::string> specs;
    for (const Flags::Flag& flag : node.flags) {
      for (const std::string& spec : ZshSpecs(flag)) specs.push_back(Quote(spec));
    }
    if (node.takes_command) specs.push_back(Quote("(-)*::command:_towline_command"));
    if (!node.children.empty()) specs.emplace_back("'(-):action:->action' '(-)*::rest:->rest'");
    absl::StrAppend(&script, "\n_", node.path, "() {\n  local context state state_descr line\n",
                    "  local -A opt_args\n  _arguments -S \\\n    ",
                    absl::StrJoin(specs, " \\\n    "), " && return\n");
    if (!node.children.empty()) {
      script += "  local -a actions=(\n";
      for (const Help& child : node.children) {
        absl::StrAppend(&script, "    ", Quote(absl::StrCat(child.name, ":", child.summary)), "\n");
      }
      absl::StrAppend(&script, "  )\n  case $state in\n    action) _describe command actions ;;\n",
                      "    rest) (($+functions[_", node.path, "_$words[1]])) && _", node.path,
                      "_$words[1] ;;\n  esac\n");
    }
    script += "}\n";
  }
  return script + kZsh;
}

class Completion final : public Subcommand {
 public:
  explicit Completion(Subcommands (*make_all)()) : make_all_(make_all) {}

  Help help() const override {
    return {"completion", "Print the script that makes Tab complete subcommands and flags",
            "bash | zsh",
            "`make install` puts both where the shells look for them.\n\n"
            "Example:\n"
            "  source <(towline completion bash)\n"};
  }

  void Declare(Flags& flags) override { flags.Required("SHELL", shell_, "bash or zsh"); }

  absl::StatusOr<int> Run() override {
    if (shell_ != "bash" && shell_ != "zsh") {
      return absl::InvalidArgumentError(
          absl::StrCat("there is completion for bash and zsh, not for `", shell_, "`"));
    }
    std::vector<Node> nodes;
    Collect({.path = "towline",
             .flags = {{.kind = Flags::Kind::kSwitch,
                        .names = "--version",
                        .help = "Print the version"}}},
            make_all_(), nodes);
    TOWLINE_RETURN_IF_ERROR(Print(shell_ == "bash" ? Bash(nodes) : Zsh(nodes)));
    return kExitOk;
  }

 private:
  Subcommands (*const make_all_)();
  std::string shell_;
};

}  // namespace

std::unique_ptr<Subcommand> CompletionSubcommand(Subcommands (*make_all)()) {
  return std::make_unique<Completion>(make_all);
}

}  // namespace towline::cli
