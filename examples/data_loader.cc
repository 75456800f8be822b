// A loader that reads files ahead of its consumer: a generator for each file yields batches of
// lines.
//
//   data_loader FILE...

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/enqueuer.h"
#include "common/status.h"
#include "server/embedded/embedded.h"

namespace {

constexpr int kBatchLines = 32;

// Runs on a worker, and pauses in Yield while the consumer is behind.
absl::Status ReadBatches(const std::string& path, towline::TaskContext& task) {
  std::ifstream file(path);
  while (file) {
    std::string batch;
    std::string line;
    for (int i = 0; i < kBatchLines && std::getline(file, line); ++i)
      absl::StrAppend(&batch, line, "\n");
    if (!batch.empty()) TOWLINE_RETURN_IF_ERROR(task.Yield(std::move(batch)));
  }
  return file.eof() ? absl::OkStatus() : absl::NotFoundError("cannot read " + path);
}

absl::Status Train(const std::vector<std::string>& files) {
  const auto setup = [](towline::Worker& worker) {
    return worker.Handle<std::string, void>("read_batches", ReadBatches);
  };
  TOWLINE_ASSIGN_OR_RETURN(const auto pool, towline::Embedded::Start({.setup = setup}));

  towline::Enqueuer<std::string> loader(pool->client(), "read_batches", files);
  for (int epoch = 1; epoch <= 2; ++epoch) {
    // A file gives the same batches each time, so a lost worker's would be read again elsewhere.
    TOWLINE_RETURN_IF_ERROR(loader.Start({.max_queue_size = 8, .deterministic = true}));
    int64_t batches = 0;
    int64_t lines = 0;
    while (true) {
      TOWLINE_ASSIGN_OR_RETURN(const std::optional<towline::Result<std::string>> batch,
                               loader.Next());
      if (!batch.has_value()) break;
      TOWLINE_RETURN_IF_ERROR(batch->status());  // A generator that failed is not the end.
      ++batches;
      lines += std::ranges::count(**batch, '\n');
    }
    std::cout << "epoch " << epoch << ": " << lines << " lines in " << batches << " batches\n";
    TOWLINE_RETURN_IF_ERROR(loader.Stop());
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: data_loader FILE...\n";
    return 2;
  }
  const absl::Status status = Train({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.ToString() << "\n";
  return status.ok() ? 0 : 1;
}
