#ifndef TOWLINE_CLI_RESUME_RESUME_TALLY_H_
#define TOWLINE_CLI_RESUME_RESUME_TALLY_H_

#include <cstdint>
#include <string>

namespace towline::cli {

// Counts what a resumed `map` does with its items, to tell the user.
class ResumeTally {
 public:
  void AddReused(bool failed) {
    ++reused_;
    if (failed) ++reused_failures_;
  }

  // For a reused item whose file could not be compared.
  void AddUnchecked(const std::string& path) { unchecked_.Add(path); }

  // For a reused item with a new or changed file that may not be its input.
  void AddDoubtful(const std::string& path) { doubtful_.Add(path); }

  void AddNew() { ++new_; }
  void AddUnfinished() { ++unfinished_; }
  void AddRetried() { ++retried_; }
  void AddChanged(const std::string& path) { changed_.Add(path); }

  uint64_t revived() const { return retried_ + changed_.count; }

  // "reusing 97 results; running 3 items: 2 new, 1 with a changed file (a.txt)". Empty if
  // nothing was counted.
  std::string Describe() const;

 private:
  struct Files {
    void Add(const std::string& path) {
      if (count++ == 0) first_path = path;
    }

    // "(a.txt)", or "(a.txt, ...)".
    std::string Example() const;

    uint64_t count = 0;
    std::string first_path;
  };

  uint64_t reused_ = 0;
  uint64_t reused_failures_ = 0;
  Files unchecked_;
  Files doubtful_;
  uint64_t new_ = 0;
  uint64_t unfinished_ = 0;
  uint64_t retried_ = 0;
  Files changed_;
};

}  // namespace towline::cli

#endif  // TOWLINE_CLI_RESUME_RESUME_TALLY_H_
