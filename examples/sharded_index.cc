// An index of the words in some files, split among workers. Each loads its shard once, and a query
// is broadcast to all of them.
//
//   sharded_index WORD[,WORD...] FILE...

#include <cstdint>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/instance.h"
#include "common/status.h"
#include "server/embedded/embedded.h"
#include "worker/instance_host.h"

namespace {

class Shard {
 public:
  absl::Status Load(const std::string& path) {
    std::ifstream file(path);
    std::string line;
    for (int64_t number = 1; std::getline(file, line); ++number) {
      for (const absl::string_view word : absl::StrSplit(line, absl::ByAnyChar(" \t\r.,;:!?"))) {
        absl::StrAppend(&places_[std::string(word)], " ", path, ":", number);
      }
    }
    return file.eof() ? absl::OkStatus() : absl::NotFoundError("cannot read " + path);
  }

  std::string Find(const std::string& word) const {
    const auto found = places_.find(word);
    return found == places_.end() ? "" : found->second;
  }

 private:
  std::map<std::string, std::string> places_;
};

// On a cluster, this is the `main` of each shard's process, with Run in place of Start.
absl::Status Serve(towline::Worker& worker) {
  towline::InstanceHost<Shard> shard(worker);
  TOWLINE_RETURN_IF_ERROR(shard.Method("load", &Shard::Load));
  TOWLINE_RETURN_IF_ERROR(shard.Method("find", &Shard::Find));
  return worker.Start();
}

absl::Status Search(absl::string_view words, const std::vector<std::string>& files) {
  TOWLINE_ASSIGN_OR_RETURN(const auto pool, towline::Embedded::Start({.run_worker = false}));
  std::vector<std::unique_ptr<towline::Worker>> workers;
  towline::InstanceQuery query;
  for (size_t rank = 0; rank < files.size(); ++rank) {
    const std::string& name = query.names.emplace_back(absl::StrCat("shard-", rank));
    workers.push_back(std::make_unique<towline::Worker>(
        towline::WorkerOptions{.endpoint = pool->endpoint(), .name = name}));
    TOWLINE_RETURN_IF_ERROR(Serve(*workers.back()));
  }

  TOWLINE_ASSIGN_OR_RETURN(const auto shards, towline::InstanceSet::Find(pool->client(), query));
  TOWLINE_ASSIGN_OR_RETURN(const auto loads, shards.Scatter("load", files));
  for (const towline::Result<>& load : loads) TOWLINE_RETURN_IF_ERROR(load.status());

  for (const absl::string_view word : absl::StrSplit(words, ',')) {
    TOWLINE_ASSIGN_OR_RETURN(const auto answers, shards.Broadcast<std::string>("find", word));
    std::cout << word << ":";
    for (const towline::Result<std::string>& places : answers) {
      TOWLINE_RETURN_IF_ERROR(places.status());
      std::cout << *places;
    }
    std::cout << "\n";
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: sharded_index WORD[,WORD...] FILE...\n";
    return 2;
  }
  const absl::Status status = Search(argv[1], {argv + 2, argv + argc});
  if (!status.ok()) std::cerr << status.ToString() << "\n";
  return status.ok() ? 0 : 1;
}
