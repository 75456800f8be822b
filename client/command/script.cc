#include "client/command/script.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/command/pipes.h"

namespace towline::internal {
namespace {

constexpr int kMaxDepth = 64;
constexpr absl::string_view kEndsWord = " \t\n;&|()<>";

bool IsNameCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }

absl::string_view LeadingName(absl::string_view text) {
  return text.substr(0, absl::c_find_if_not(text, IsNameCharacter) - text.begin());
}

// Whether the word after this one, at the beginning of a command, is still no argument.
bool PrecedesCommand(absl::string_view word) {
  constexpr std::array<absl::string_view, 12> kReserved = {
      "!", "{", "}", "do", "done", "elif", "else", "fi", "if", "then", "until", "while"};
  const absl::string_view name = LeadingName(word);
  return absl::c_linear_search(kReserved, word) ||
         (!name.empty() && absl::StartsWith(word.substr(name.size()), "="));
}

bool IsOneHole(absl::string_view word) {
  return absl::c_count(word, kHole) == 1 &&
         absl::c_all_of(word, [](char c) { return c == kHole || c == '"' || c == '\''; });
}

// What the scanners of a script and of its parts have in common.
struct Job {
  // Whether there is anything to do in `text`, which is otherwise copied as it is.
  bool Concerns(absl::string_view text) const {
    return absl::StrContains(text, guards_pipes ? '|' : kHole);
  }

  HoleFiller fill;
  bool guards_pipes = false;
  size_t holes = 0;
  int depth = 0;
  absl::Status status;
  FilledScript result;
};

// NOLINTBEGIN(misc-no-recursion): the grammar is recursive, and kMaxDepth bounds it.

// Copies text to the job's result. Each method takes one construct of the shell's grammar.
class Scanner {
 public:
  Scanner(absl::string_view text, Job& job) : rest_(text), job_(job), out_(job.result.text) {}

  // To the end or, if `nested`, through the ")" of a command substitution. Returns what
  // FilledScript::ends_with_argument is.
  bool Commands(bool nested);

  // Through `closer`, or to the end if there is none.
  void Text(Quoting quoting, absl::string_view closer);

 private:
  struct HereDocument {
    std::string delimiter;
    bool quoted = false;
    bool strips_tabs = false;

    // Where the delimiter's word is in the result.
    size_t at = 0;
    size_t size = 0;
  };

  bool Next(char c) const { return !rest_.empty() && rest_[0] == c; }
  bool InWord() const { return !rest_.empty() && !absl::StrContains(kEndsWord, rest_[0]); }

  absl::string_view Skip(size_t count) {
    const absl::string_view skipped = rest_.substr(0, count);
    rest_.remove_prefix(skipped.size());
    return skipped;
  }

  void Copy(size_t count = 1) { absl::StrAppend(&out_, Skip(count)); }

  bool CopyIf(absl::string_view text) {
    if (!absl::StartsWith(rest_, text)) return false;
    Copy(text.size());
    return true;
  }

  void Hole(Quoting quoting) {
    Skip(1);
    out_ += job_.fill(job_.holes++, quoting);
  }

  void Refuse(absl::string_view why) {
    job_.status.Update(absl::InvalidArgumentError(why));
    rest_ = {};
  }

  absl::string_view Word();
  void Comment();
  void Piece(Quoting quoting);
  void SingleQuotes();
  void DollarQuotes();
  void Dollar(Quoting quoting);
  void Backquotes(Quoting quoting);
  HereDocument HereOperator();
  void HereBodies(std::vector<HereDocument> documents);
  void LiteralText();

  absl::string_view rest_;
  Job& job_;
  std::string& out_;
};

bool Scanner::Commands(bool nested) {
  std::string open;  // '(' for each subshell, and 'c' for each `case`, whose patterns end with ")".
  std::vector<HereDocument> documents;
  bool at_command = true;
  absl::string_view redirection;  // The operator, if the next word is its file.
  bool was_argument = false;
  PipeGuard guard(out_);
  while (!rest_.empty()) {
    was_argument = false;
    if (CopyIf(" ") || CopyIf("\t") || CopyIf("\\\n")) continue;
    const size_t begin = out_.size();
    if (Next('#')) {
      Comment();
    } else if (absl::StartsWith(rest_, "<<") && !absl::StartsWith(rest_, "<<<")) {
      documents.push_back(HereOperator());
      if (job_.guards_pipes) guard.AfterWord(begin);
    } else if (Next('<') || Next('>')) {
      redirection = Skip(rest_.find_first_not_of("<>&|"));
      absl::StrAppend(&out_, redirection);
      if (job_.guards_pipes) guard.AfterWord(begin);
    } else if (InWord()) {
      const absl::string_view word = Word();
      if (job_.guards_pipes) guard.AfterWord(begin);
      was_argument = !at_command && word.size() == 1 && word[0] == kHole;
      if ((redirection == ">" || redirection == ">|") && IsOneHole(word)) {
        job_.result.overwritten_holes.push_back(job_.holes - 1);
      }
      if (!std::exchange(redirection, "").empty() || !at_command) continue;
      if (word == "case") open += 'c';
      if (word == "esac" && absl::EndsWith(open, "c")) open.pop_back();
      at_command = word == "esac" || PrecedesCommand(word);
    } else {
      const char c = rest_[0];
      const bool doubled = absl::StrContains("|&;", c) && rest_.size() > 1 && rest_[1] == c;
      const absl::string_view token = Skip(doubled ? 2 : 1);
      if (job_.guards_pipes) guard.BeforeOperator(token);
      absl::StrAppend(&out_, token);
      at_command = true;
      if (c == '\n') HereBodies(std::exchange(documents, {}));
      if (c == '(') open += c;
      if (c == ')' && open.empty() && nested) break;
      if (c == ')' && absl::EndsWith(open, "(")) open.pop_back();
    }
  }
  return was_argument;
}

absl::string_view Scanner::Word() {
  const absl::string_view start = rest_;
  while (InWord()) Piece(Quoting::kBare);
  return start.substr(0, start.size() - rest_.size());
}

void Scanner::Comment() {
  while (!rest_.empty() && !Next('\n')) {
    if (Next(kHole)) {
      Skip(1);
      ++job_.holes;
    } else {
      Copy();
    }
  }
}

void Scanner::Text(Quoting quoting, absl::string_view closer) {
  size_t parentheses = 0;
  while (!rest_.empty() && (closer.empty() || parentheses > 0 || !CopyIf(closer))) {
    if (quoting == Quoting::kArithmetic && Next('(')) ++parentheses;
    if (parentheses > 0 && Next(')')) --parentheses;
    if (closer == "}" && quoting == Quoting::kText && CopyIf("\"")) {
      Text(quoting, "\"");
    } else {
      Piece(quoting);
    }
  }
}

// One character, or all that it opens.
void Scanner::Piece(Quoting quoting) {
  const bool bare = quoting == Quoting::kBare;
  if (++job_.depth > kMaxDepth) {
    Refuse(absl::StrCat("the script nests quotes and substitutions over ", kMaxDepth, " deep"));
  } else if (Next(kHole)) {
    Hole(quoting);
  } else if (Next('\\') && rest_.size() > 1 && rest_[1] == kHole) {
    Skip(1);
    if (!bare) out_ += "\\\\";
  } else if (Next('$')) {
    Dollar(quoting);
  } else if (Next('`')) {
    Backquotes(quoting);
  } else if (bare && CopyIf("'")) {
    SingleQuotes();
  } else if (bare && CopyIf("\"")) {
    Text(Quoting::kDouble, "\"");
  } else {
    Copy(Next('\\') ? 2 : 1);
  }
  --job_.depth;
}

void Scanner::SingleQuotes() {
  while (!rest_.empty() && !CopyIf("'")) Next(kHole) ? Hole(Quoting::kSingle) : Copy();
}

// A shell without $'...' reads "$" and single quotes, so the "$" is repeated only where it matters.
void Scanner::DollarQuotes() {
  while (!rest_.empty() && !CopyIf("'")) {
    if (Next(kHole)) {
      out_ += '\'';
      Hole(Quoting::kBare);
      const size_t special = rest_.find_first_of(absl::string_view("\\'\0", 3));
      out_ += special != absl::string_view::npos && rest_[special] == '\\' ? "$'" : "'";
    } else if (Next('\\') && rest_.size() > 1 && rest_[1] == kHole) {
      Copy();
      out_ += '\\';
    } else {
      Copy(Next('\\') ? 2 : 1);
    }
  }
}

void Scanner::Dollar(Quoting quoting) {
  if (CopyIf("$$")) return;
  if (CopyIf("$((")) {
    Text(Quoting::kArithmetic, "))");
  } else if (CopyIf("$(")) {
    Commands(/*nested=*/true);
  } else if (CopyIf("${")) {
    Text(quoting == Quoting::kDouble ? Quoting::kText : quoting, "}");
  } else if (quoting == Quoting::kBare && CopyIf("$'")) {
    DollarQuotes();
  } else {
    Skip(1);
    const absl::string_view name = Skip(LeadingName(rest_).size());
    // What fills a hole must not become a part of the name.
    if (!Next(kHole) || (!name.empty() && absl::ascii_isdigit(name[0]))) {
      absl::StrAppend(&out_, "$", name);
    } else {
      out_ += name.empty() ? "\\$" : absl::StrCat("${", name, "}");
    }
  }
}

// The shell removes one level of backslashes before it reads what is inside. $(...) has none.
void Scanner::Backquotes(Quoting quoting) {
  const absl::string_view escapable = quoting == Quoting::kDouble ? "$`\\\"" : "$`\\";
  std::string body;
  size_t end = 1;
  for (; end < rest_.size() && rest_[end] != '`'; ++end) {
    if (rest_[end] == '\\' && end + 1 < rest_.size() &&
        absl::StrContains(escapable, rest_[end + 1])) {
      ++end;
    }
    body += rest_[end];
  }
  if (!job_.Concerns(body)) {
    Copy(end + 1);
    return;
  }
  const bool closed = end < rest_.size();
  Skip(end + 1);
  out_ += "$( ";
  Scanner(body, job_).Commands(/*nested=*/false);
  if (absl::StrContains(body, '#') || absl::StrContains(body, "<<")) out_ += '\n';
  if (closed) out_ += ')';
}

Scanner::HereDocument Scanner::HereOperator() {
  HereDocument document;
  Copy(2);
  document.strips_tabs = CopyIf("-");
  Copy(rest_.find_first_not_of(" \t"));
  document.at = out_.size();
  char quote = 0;
  while (quote == 0 ? InWord() : !rest_.empty()) {
    if (quote == 0 ? Next('\'') || Next('"') : Next(quote)) {
      quote = quote == 0 ? rest_[0] : '\0';
      document.quoted = true;
    } else {
      if (quote == 0 && CopyIf("\\")) document.quoted = true;
      absl::StrAppend(&document.delimiter, rest_.substr(0, 1));
    }
    Copy();
  }
  if (absl::StrContains(document.delimiter, kHole)) {
    Refuse("a placeholder cannot name the end of a here-document");
  }
  document.size = out_.size() - document.at;
  return document;
}

void Scanner::HereBodies(std::vector<HereDocument> documents) {
  std::vector<HereDocument> renamed;
  for (HereDocument& document : documents) {
    const absl::string_view start = rest_;
    absl::string_view body = start;
    absl::string_view last_line;
    while (!rest_.empty() && last_line.empty()) {
      const absl::string_view line = Skip(std::min(rest_.find('\n'), rest_.size()) + 1);
      absl::string_view text = absl::StripSuffix(line, "\n");
      while (document.strips_tabs && absl::ConsumePrefix(&text, "\t")) {
      }
      if (text != document.delimiter) continue;
      last_line = line;
      body = start.substr(0, line.data() - start.data());
    }
    if (!job_.Concerns(body) || (document.quoted && job_.guards_pipes)) {
      absl::StrAppend(&out_, body, last_line);
    } else if (!document.quoted) {
      Scanner(body, job_).Text(Quoting::kText, "");
      absl::StrAppend(&out_, last_line);
    } else {
      document.delimiter = "TOWLINE_END";
      while (absl::StrContains(body, document.delimiter)) document.delimiter += document.delimiter;
      Scanner(body, job_).LiteralText();
      if (!last_line.empty()) absl::StrAppend(&out_, document.delimiter, "\n");
      renamed.push_back(std::move(document));
    }
  }
  for (; !renamed.empty(); renamed.pop_back()) {
    out_.replace(renamed.back().at, renamed.back().size, renamed.back().delimiter);
  }
}

void Scanner::LiteralText() {
  while (!rest_.empty()) {
    if (Next('\\') || Next('$') || Next('`')) out_ += '\\';
    Next(kHole) ? Hole(Quoting::kText) : Copy();
  }
}

// NOLINTEND(misc-no-recursion)

}  // namespace

absl::StatusOr<FilledScript> FillScript(absl::string_view script, HoleFiller fill) {
  Job job = {.fill = fill};
  job.result.ends_with_argument = Scanner(script, job).Commands(/*nested=*/false);
  if (!job.status.ok()) return job.status;
  return std::move(job.result);
}

absl::StatusOr<std::string> GuardPipes(absl::string_view script) {
  if (!absl::StrContains(script, '|')) return std::string(script);
  const auto no_holes = [](size_t, Quoting) { return std::string(); };
  Job job = {.fill = no_holes, .guards_pipes = true};
  Scanner(script, job).Commands(/*nested=*/false);
  if (!job.status.ok()) return job.status;
  if (job.result.text == script) return std::move(job.result.text);
  return absl::StrCat(kPipeGuardPrologue, job.result.text);
}

}  // namespace towline::internal
