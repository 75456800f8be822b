#include "cli/resume/resume_tally.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/shell/terminal.h"

namespace towline::cli {
namespace {

// Makes ": 2 new, 1 unfinished", without the parts of which there are none.
class Breakdown {
 public:
  Breakdown& Add(uint64_t count, absl::string_view what) {
    if (count > 0) parts_.push_back(absl::StrCat(count, " ", what));
    return *this;
  }

  std::string Text() const { return parts_.empty() ? "" : ": " + absl::StrJoin(parts_, ", "); }

 private:
  std::vector<std::string> parts_;
};

}  // namespace

std::string ResumeTally::Files::Example() const {
  return absl::StrCat("(", first_path, count > 1 ? ", ...)" : ")");
}

std::string ResumeTally::Describe() const {
  const uint64_t to_run = new_ + unfinished_ + revived();
  if (reused_ + to_run == 0) return "";
  Breakdown reused;
  reused.Add(reused_failures_, "failed")
      .Add(unchecked_.count,
           "with a file that is gone or cannot be checked " + unchecked_.Example())
      .Add(doubtful_.count, "with a changed file that may not be its input " + doubtful_.Example());
  Breakdown running;
  running.Add(new_, "new")
      .Add(unfinished_, "unfinished")
      .Add(retried_, "failed before")
      .Add(changed_.count, "with a changed file " + changed_.Example());
  return absl::StrCat("reusing ", Count(reused_, "result"), reused.Text(), "; running ",
                      Count(to_run, "item"), running.Text());
}

}  // namespace towline::cli
