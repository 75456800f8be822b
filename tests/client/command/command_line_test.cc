// Fields, scripts on real shells, and the choice of GPUs.

#include "client/command/command_line.h"

#include <array>
#include <cstdio>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/support/parse.h"
#include "tests/support/status_matchers.h"
#include "worker/machine/gpus.h"

namespace towline::testing {
namespace {

using ::testing::ElementsAre;
using Words = std::vector<std::string>;

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

TEST(Fields, ByNameOrPlaceAndInParts) {
  const CommandItem item = {"whole", {{"In File", "d/a.txt"}, {"size (MB)", "{1}"}, {"1", "one"}}};
  const auto expand = [&item](const std::string& word) { return ExpandWord(word, {item}); };
  EXPECT_EQ(expand("{In File} {in_file.} {in-file/} {in file//} {IN_FILE/.}").value(),
            "d/a.txt d/a a.txt d a");
  EXPECT_EQ(expand("{} {size (MB)} {2} {1}").value(), "whole {1} {1} one");
  const std::string others = "{print $1} {a,b} {1..3} ${HOME} {{.Id}} { x }";
  EXPECT_EQ(expand(others).value(), others);
  EXPECT_EQ(expand("{{print}} {{2}} {{}}").value(), "{print} {2} {}");
  for (const char* unknown : {"{infile}", "{in fil}", "{4}", "{0}", "{a.b/}"}) {
    EXPECT_THAT(expand(unknown), FailsWith(kInvalid, "only {In File} {size (MB)} {1}")) << unknown;
  }
  EXPECT_EQ(ExpandWord("{print} {1}", {{"a line"}}).value(), "{print} {1}");
}

TEST(Fields, NamesAreRequiredOrPossible) {
  FieldNames names;
  names.Add("{a/.}{2}{{b}}${c}{d e}{a}{v (m/s).}{f,g.}{}{#}{%}{/.}");
  EXPECT_THAT(names.required, ElementsAre("a", "d e", "v (m/s)"));
  EXPECT_THAT(names.possible, ElementsAre("f,g.", "f,g"));
}

TEST(Fields, SlipInANameWithPunctuationIsRefused) {
  const CommandItem item = {"", {{"Size (MB)", "1"}, {"Name, first", "2"}, {"loss(val)", "3"}}};
  EXPECT_EQ(ExpandWord("{size (mb)}{name, first}{loss(val)}", {item}).value(), "123");
  for (const char* slip : {"{Size (GB)}", "{Weight [kg]}", "{Cost ($)}", "{Done %}", "{Size(MB)}",
                           "{Nmae, first}", "{loss(vall)}"}) {
    EXPECT_THAT(ExpandWord(slip, {item}), FailsWith(kInvalid, absl::StrCat("no field ", slip)));
  }
  const std::string code = "{print ($1)} {exit(1)} {a[0]} {n%2} {% if %} {s/a/b/} {x ()y)}";
  EXPECT_EQ(ExpandWord(code, {item}).value(), code);
}

TEST(Fields, ExactNameWinsAndATieIsRefused) {
  const CommandItem item = {"", {{"ab", "1"}, {"AB", "2"}}};
  EXPECT_EQ(ExpandWord("{AB}{ab}", {item}).value(), "21");
  EXPECT_THAT(ExpandWord("{Ab}", {item}), FailsWith(kInvalid, "two fields"));
}

v1::Command Script(const std::string& text) {
  v1::Command command;
  command.add_argv(text);
  command.set_shell(true);
  return command;
}

// Returns the stdout and stderr of a line of bash.
std::string Bash(const std::string& line) {
  const std::string quoted = absl::StrReplaceAll(line, {{"'", "'\\''"}});
  // NOLINTNEXTLINE(bugprone-command-processor): running a shell is the test.
  FILE* pipe = popen(absl::StrCat("exec bash -c '", quoted, "' 2>&1").c_str(), "r");
  std::string output;
  for (int c = 0; (c = fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  pclose(pipe);
  return output;
}

TEST(Script, ItemIsOneWordOfDataHoweverItIsQuoted) {
  std::string every_byte;
  for (int byte = 1; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  const Words items = {every_byte, "a  b * $(echo X) `echo X` '\"\\ $HOME {}\nEND\n; echo X #", ""};

  // Each prints its second column, with the item for "@".
  const std::vector<std::array<std::string, 2>> cases = {
      {"printf '<%s>' {} a{}b", "<@><a@b>"},
      {"printf '<%s>'  \n", "<@>"},
      {R"(printf '<%s>' '{}' 'a {} $b' "{}" "a '{}' \" b")", "<@><a @ $b><@><a '@' \" b>"},
      {R"(x=v; printf '<%s>' $x{} "$x{}" ${} "${}" \{} "\{}" $#)", "<v@><v@><$@><$@><@><\\@><0>"},
      {R"x(printf '<%s>' "$(printf '(%s)' {} '{}' "{}")")x", "<(@)(@)(@)>"},
      {R"x(printf '<%s>' "`printf '(%s)' {} '{}' \"{}\" '\\'`")x", "<(@)(@)(@)(\\)>"},
      {R"x(printf '<%s>' "$( (case a in a) printf '(%s)' '{}';; esac) )" '{}')x", "<(@)><@>"},
      {R"(printf '<%s>' ${u:-{}} "${u:-{}}" "${u:-'{}'}" ${u:-'{}'})", "<@><@><'@'><@>"},
      {"f() { printf '<%s>' {}; }; set -u -- x; IFS=a; f y", "<@>"},
      {"# it's {}\nprintf '<%s>' a#'{}' # \"", "<a#@>"},
      {"cat <<END; printf '<%s>' '{}'\n'{}' \"{}\" $(printf '(%s)' '{}')\nEND\nprintf %s '{}'",
       "'@' \"@\" (@)\n<@>@"},
      {"cat <<'A B' - /dev/fd/3 3<<-\\C\n$x `{}` \\{} TOWLINE_END\nA B\n\t\\$ {}\n\tC\nprintf %s "
       "{}",
       "$x `@` \\@ TOWLINE_END\n\\$ @\n@"},
  };
  for (const auto& [text, expected] : cases) {
    for (const std::string& item : items) {
      const std::string output = absl::StrReplaceAll(expected, {{"@", item}});
      ASSERT_OK_AND_ASSIGN(const Words argv, ExpandCommand(Script(text), {{item}}));
      ASSERT_OK_AND_ASSIGN(const std::string shown, DescribeCommand(Script(text), {{item}}));
      // As /bin/sh, as bash where that is /bin/sh, and as --dry-run prints it.
      const std::string arguments = QuoteCommand({argv.begin() + 1, argv.end()});
      EXPECT_EQ(
          Bash(absl::StrCat("/bin/sh ", arguments, "; bash --posix ", arguments, "; ", shown)),
          absl::StrCat(output, output, output))
          << text;
    }
  }
}

TEST(Script, ArithmeticTakesOnlyNumbers) {
  const v1::Command sum = Script("echo $(( ({} + {#}) * $(printf %s '{}' | wc -c) ))");
  EXPECT_EQ(Bash(QuoteCommand(ExpandCommand(sum, {{"-3"}}).value())), "-4\n");
  EXPECT_THAT(ExpandCommand(sum, {{"a[$(x)]"}}), FailsWith(kInvalid, "whole number"));
}

TEST(Script, ItemIsNeverAppendedWhereItWouldRun) {
  for (const char* text : {"", "echo;", "echo |", "a &&", "A=1", "if", "echo # note", "echo 'a",
                           "(echo)", "for a in b; do c; done", "cat <<E\nx\nE", ">file"}) {
    EXPECT_THAT(ExpandCommand(Script(text), {{"rm"}}), FailsWith(kInvalid, "put {}")) << text;
  }
  EXPECT_THAT(ExpandCommand(Script("cat <<{}"), {{"x"}}), FailsWith(kInvalid, "here-document"));
  std::string deep;
  for (int i = 0; i < 100'000; ++i) deep += "$(";
  EXPECT_THAT(ExpandCommand(Script(deep + "{}"), {{"x"}}), FailsWith(kInvalid, "64 deep"));
}

// Returns the stdout of a script and then its exit code, after checking that bash agrees.
std::string Outcome(const std::string& script) {
  const Words argv = ExpandCommand(Script(script + "\n# {}"), {{"item"}}).value();
  const std::string rest =
      QuoteCommand({argv.begin() + 1, argv.end()}) + " 2> /dev/null; echo \"exit $?\"";
  std::string outcome = Bash("/bin/sh " + rest);
  EXPECT_EQ(Bash("bash --posix " + rest), outcome) << script;
  return outcome;
}

TEST(Script, FailsWhenACommandBeforeAPipeFails) {
  for (const char* script : {
           "false | cat",
           "true | false | cat; echo not reached",
           "false|cat && echo not reached",
           "no-such-program {} | cat",
           "sh -c 'kill -KILL $$' | cat",
           "cat < /absent | cat",
           "grep x /absent | cat",
           "n=$(false | cat); echo not reached",
           "n=\"`false | cat`\"",
           "true \"$(false | cat)\"",
           "cat <<E > /dev/null\n$(false | cat)\nE",
           "{ exit 3; } | cat",
           "set -eu; (false; echo not reached) | cat",
           "f() { false | cat; }; f",
           "for i in 1 2; do false | cat; done | cat",
           "set -e; for i in 1 2; do false; true; done | cat",
           "for i in 1 2; do false || exit; done | cat",
           "for i in /absent /dev/null; do cat $i; done | cat",
           "for i in /absent /dev/null; do grep x $i\ndone < /dev/null | cat",
           "for i in 1; do [ $i = 1 ] && false; done | cat",
           "for i in 1; do false &&\n true | cat && { true; }; done | cat",
           "for i in 1; do for j in 1; do { true | false; } done done | cat",
           "for i in 1; do case $i in 1) false;; 2) true;; esac; done | cat",
           "if false; then true; elif true; then false; else true; fi | cat",
           "{ true; for i in 1; do false; done; } | cat",
           "while read l; do :; done < /absent | cat",
           "{ false && while false; do :; done; } | cat",
           "{ grep x /dev/null; false; } | cat",
           "(false && grep x /dev/null) | cat",
           "{ true; grep x /absent; } | cat",
           "case a in a) false;; b) grep x;; esac | cat",
           "exec false | cat",
           "f() { exec false; }; f | cat",
           "{ trap : EXIT; false; } | cat",
           "2> /dev/null < /dev/null false grep | cat",
           "echo /dev/null | xargs grep x | cat",
           "if false | cat; then true; fi",
           "case a in b|a) false | cat;; esac",
           "false | grep x || true",
           "false |\n  cat &\nwait",
       }) {
    EXPECT_EQ(Outcome(script), "exit 1\n") << script;
  }
}

TEST(Script, PipesThatWorkDoWhatTheyWouldInAPlainShell) {
  for (const char* script : {
           "yes | head -1",
           "while :; do echo y; done | head -1",
           "if yes | grep -q y; then echo found; else echo missed; fi",
           "! echo a | grep -q b && echo none",
           "echo a | LC_ALL=C grep b | wc -l",
           "{ false || true; } | wc -l",
           "echo a | sh -c 'cat > /dev/null; exit 7'",
           R"(echo 'a|b' "c|d" e\|f ${u:-g|h} $((1|2)) # i|j)",
           "false || echo a >| /dev/null; echo b 2>&1 | cat",
           "echo if done } | cat; x=1 | cat; > /dev/null echo a | cat",
           "echo $(echo a | cat) $( (echo b) | cat) `echo 'c\\\\' | cat`",
           "case a in (b|c) echo no;; a|d) echo a | cat;; e|f) ;; esac | cat; echo b | cat",
           "case a in\n a) echo $(case b in b|c) echo b | cat; esac)\nesac",
           "f() { for i do echo $i | cat; done | cat; }; f a b | cat",
           "if true; then { echo a; } fi | cat; until (true) do :; done | cat",
           "cat <<'A' | { cat; cat <<B; } | cat\n$(false | cat) {}\nA\n| $(echo b | cat)\nB",
           "trap 'echo bye' EXIT; echo a | cat",
           "(exit 7); echo $? | cat; false; true | { echo $?; } | cat",
           "set -e; false || echo $? | cat; echo $?",
           "IFS=01; false; echo \"$?\" | grep 1 | grep 2 | cat",
           "< /dev/null grep x | wc -l; 2>&1 <&0 grep x /dev/null | wc -l",
           "<<E grep x | wc -l\na\nE",
           "timeout -s KILL 9m stdbuf -oL 'grep' x /dev/null | wc -l",
           "exec grep x /dev/null | wc -l; env -i timeout 600 grep x /dev/null | wc -l",
           "yes | grep y | head -1",
           "echo b | while read l; do [ $l = a ] && echo $l; done | wc -l",
           "set -e; for i in b; do [ $i = a ] && echo $i; done 2>&1 | wc -l",
           "if true; then test a = b && echo a; fi | wc -l",
           "for i in 1; do false && echo a || echo b; done | cat",
           "for i in 1; do grep -q x /dev/null && echo a; done | cat",
           "true && for i in 1; do :; done | cat",
           "for i in 1 2; do echo a | grep b; done | wc -l",
           "for i in 1 2; do echo $i; [ $i = 3 ]; done | cat; for i in 1; do ! true; done | cat",
           "for i in 1; do false || echo a; done | cat; for i in 1; do n=$(false); done | cat",
           "for i in 1 2; do cat <<E\n$i $(echo a | cat)\nE\ndone | cat",
           "for i in 1; do if false; then false; fi; done | cat; while false; do :; done | cat",
           "for i in 1; do false; done; for i in 1; do echo $(false) a; done | cat",
           "{ echo a; for i in b; do [ $i = a ] && echo $i; done } | wc -l",
           "(cd / && echo a | grep x) | wc -l; { grep x <<E\na\nE\n} | wc -l",
       }) {
    const std::string plain = absl::StrReplaceAll(script, {{"{}", "item"}});
    EXPECT_EQ(Outcome(script), Bash(QuoteCommand({"/bin/sh", "-c", plain}) + "; echo \"exit $?\""))
        << script;
  }
  const v1::Command bashisms = Script("function f { [[ {} =~ (a|b) ]] && echo y | cat; }; f | cat");
  Words argv = ExpandCommand(bashisms, {{"a"}}).value();
  argv[0] = "bash";
  EXPECT_EQ(Bash(QuoteCommand(argv)), "y\n");
}

TEST(Script, OutputThatWouldEmptyTheInputIsRefused) {
  for (const char* text : {"zcat {} > {.}", "zcat <{} >\"{.}\"", "> '{.}' zcat {}"}) {
    EXPECT_OK(ExpandCommand(Script(text), {{"d/a.gz"}}));
    for (const char* item : {"d/plain", "d/.env"}) {
      EXPECT_THAT(ExpandCommand(Script(text), {{item}}), FailsWith(kInvalid, "would overwrite d/"));
    }
  }
  for (const char* words :
       {R"(shell: true argv: 'tool {} -o "{.}"; true')", "shell: true argv: 'dd if={} of={.}'",
        "argv: ['cc', '{}', '-o', '{.}']"}) {
    const auto command = Parse<v1::Command>(absl::StrCat("folder: '/bin' ", words));
    EXPECT_THAT(ExpandCommand(command, {{"sh"}}), FailsWith(kInvalid, "would overwrite sh"));
    EXPECT_OK(ExpandCommand(command, {{"no-file"}}));
  }
  const CommandItem row = {"", {{"in", "a.txt"}, {"n", "a.txt"}}};
  EXPECT_THAT(ExpandCommand(Script("sort {in} > {in/}"), {row}), FailsWith(kInvalid, "{in}"));
  for (const char* text : {"echo {n} > {in/}", "date > {in/}", "cat {in} > {in/}.new"}) {
    EXPECT_OK(ExpandCommand(Script(text), {row})) << text;
  }
}

TEST(Script, DryRunReadsLikeTheScript) {
  EXPECT_EQ(DescribeCommand(Script("zcat {} | wc -l > \"{.}.n\""), {{"a $b.gz"}}).value(),
            R"(zcat 'a $b.gz' | wc -l > "a \$b.n")");
}

// The ids, with "!" if they are exclusive.
absl::StatusOr<std::string> Choose(const std::string& wanted,
                                   const std::optional<std::string>& inherited,
                                   std::map<std::string, uint32_t> resources = {}) {
  TOWLINE_ASSIGN_OR_RETURN(const Gpus gpus, ChooseGpus(wanted, resources, inherited));
  EXPECT_EQ(resources["gpu"], gpus.ids.size());
  return absl::StrJoin(gpus.ids, ",") + (gpus.exclusive ? "!" : "");
}

TEST(Gpus, AreNeverOutsideTheInheritedOnes) {
  EXPECT_EQ(Choose("", std::nullopt).value(), "");
  EXPECT_EQ(Choose("1, 0", std::nullopt).value(), "1,0!");
  EXPECT_EQ(Choose("", std::nullopt, {{"gpu", 2}}).value(), "0,1!");
  EXPECT_EQ(Choose("", "2,GPU-ab,2,-1,3").value(), "2,GPU-ab");
  EXPECT_EQ(Choose("", "4,5,6", {{"gpu", 2}}).value(), "4,5!");
  EXPECT_EQ(Choose("5", "4,5").value(), "5!");
  EXPECT_EQ(Choose("0,1", "4,5").value(), "4,5!");
  EXPECT_THAT(Choose("2", "4,5"), FailsWith(kInvalid, "not among CUDA_VISIBLE_DEVICES=4,5"));
  EXPECT_THAT(Choose("0", ""), FailsWith(kInvalid, "not among"));
  EXPECT_THAT(Choose("", "4", {{"gpu", 2}}), FailsWith(kInvalid, "gpu=2"));
  EXPECT_THAT(Choose("0,1", std::nullopt, {{"gpu", 4}}), FailsWith(kInvalid, "gpu=4"));
  for (const char* wanted : {"0,00", "0,", "all", "0-3"}) {
    EXPECT_THAT(Choose(wanted, std::nullopt), FailsWith(kInvalid, "distinct")) << wanted;
  }
}

TEST(Gpus, OneIsHandedOutAgainOnlyOnceItIsFree) {
  GpuPool pool({{"4", "5", "6"}, /*exclusive=*/true});
  std::stop_source stop;
  GpuPool::Lease two = pool.Take(2, stop.get_token()).value();
  const GpuPool::Lease one = pool.Take(1, stop.get_token()).value();
  EXPECT_EQ(two->variables.at(kGpuVariable) + " " + one->variables.at(kGpuVariable), "4,5 6");
  EXPECT_EQ(pool.Take(0, stop.get_token()).value()->variables.at(kGpuVariable), "");
  {
    const std::jthread release([&two] { two.reset(); });
    EXPECT_EQ(pool.Take(1, stop.get_token()).value()->ids.at(0), "4");
  }
  const std::jthread cancel([&stop] { stop.request_stop(); });
  EXPECT_TRUE(absl::IsCancelled(pool.Take(3, stop.get_token()).status()));
  EXPECT_TRUE(GpuPool({{"4"}}).Take(0, {}).value()->variables.empty());
}

TEST(Gpus, AListMeansTheOrderOfTheBusUnlessAnotherIsInherited) {
  std::map<std::string, uint32_t> resources;
  GpuPool listed(ChooseGpus("1", resources, std::nullopt).value());
  EXPECT_EQ(listed.Take(1, {}).value()->variables.at("CUDA_DEVICE_ORDER"), "PCI_BUS_ID");
  EXPECT_FALSE(ChooseGpus("1", resources, "0,1").value().in_bus_order);
}

}  // namespace
}  // namespace towline::testing
