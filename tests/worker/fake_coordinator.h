#ifndef TOWLINE_TESTS_WORKER_FAKE_COORDINATOR_H_
#define TOWLINE_TESTS_WORKER_FAKE_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "towline/v1/worker.pb.h"
#include "worker/worker.h"

namespace towline::testing {

// How long a test waits for something that should happen.
inline constexpr absl::Duration kPatience = absl::Seconds(30);

// Polls what cannot be waited for, such as another process's files. False after kPatience.
bool Eventually(absl::FunctionRef<bool()> condition);

// A new, empty folder.
std::string MakeTestFolder();

// A WorkerService on loopback that says only what a test tells it to, so that the test decides the
// order of events. It serves one stream at a time, and accepts every hello and goodbye.
class FakeCoordinator {
 public:
  FakeCoordinator();
  ~FakeCoordinator();

  // The options of a worker that connects here.
  WorkerOptions Options(uint32_t slots) const;

  // Waits for a stream, and writes to it. The text is a WorkResponse's.
  void Send(const v1::WorkResponse& response);
  void Send(const std::string& text);

  // Ends the stream, and forgets what it heard on it.
  void HangUp(const absl::Status& status);

  // Acknowledges outcomes as they come, from now on.
  void AcknowledgeAll();

  // Waits until `done` holds for the requests of the latest stream, merged into one, and returns
  // that. Fails the test after kPatience.
  v1::WorkRequest Await(const std::function<bool(const v1::WorkRequest&)>& done);
  v1::WorkRequest AwaitHello();
  v1::WorkRequest AwaitGoodbye();
  v1::Outcome AwaitOutcome(uint64_t attempt_id);

  size_t largest_request_bytes() const;

 private:
  class Service;

  const std::unique_ptr<Service> service_;
};

// A response with one batch, whose attempt ids count from `first_id`.
v1::WorkResponse Tasks(const std::string& handler, uint64_t first_id,
                       const std::vector<std::string>& inputs);

}  // namespace towline::testing

#endif  // TOWLINE_TESTS_WORKER_FAKE_COORDINATOR_H_
