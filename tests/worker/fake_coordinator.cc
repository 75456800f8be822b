#include "tests/worker/fake_coordinator.h"

#include <glog/logging.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/net/stream.h"
#include "tests/support/packing.h"
#include "towline/v1/worker.grpc.pb.h"

namespace towline::testing {

bool Eventually(absl::FunctionRef<bool()> condition) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

std::string MakeTestFolder() {
  std::string path = ::testing::TempDir() + "worker-XXXXXX";
  PCHECK(mkdtemp(path.data()) != nullptr);
  return path;
}

class FakeCoordinator::Service : public v1::WorkerService::CallbackService {
 public:
  // Lives for one stream. All its calls but the reactions need the service's mutex.
  class Stream : public grpc::ServerBidiReactor<v1::WorkRequest, v1::WorkResponse> {
   public:
    explicit Stream(Service& service) : service_(service) { StartRead(&request_); }

    void Send(const v1::WorkResponse& response) {
      if (ending_.has_value()) return;
      for (v1::Batch& batch : *queue_.emplace_back(response).mutable_batches()) {
        if (batch.tasks_size() % 2 == 1) Pack(batch);  // So that tests meet both forms.
      }
      if (queue_.size() == 1) StartWrite(&queue_.front());
    }

    void End(const absl::Status& status) {
      if (ending_.has_value()) return;
      ending_ = status;
      if (service_.stream == this) service_.stream = nullptr;
      if (queue_.empty()) Finish(ToGrpc(status));
    }

   private:
    void OnReadDone(bool ok) override {
      const absl::MutexLock lock(&service_.mutex);
      if (!ok || ending_.has_value()) return End(absl::OkStatus());
      if (request_.has_hello()) {
        service_.stream = this;
        service_.heard.Clear();
        Send({});
      }
      service_.largest_bytes = std::max(service_.largest_bytes, request_.ByteSizeLong());
      Unpack(request_);
      service_.heard.MergeFrom(request_);
      service_.Acknowledge();
      if (request_.goodbye()) return End(absl::OkStatus());
      StartRead(&request_);
    }

    void OnWriteDone(bool /*ok*/) override {
      const absl::MutexLock lock(&service_.mutex);
      queue_.pop_front();
      if (!queue_.empty()) return StartWrite(&queue_.front());
      if (ending_.has_value()) Finish(ToGrpc(*ending_));
    }

    void OnDone() override {
      const absl::MutexLock lock(&service_.mutex);
      delete this;
    }

    Service& service_;
    v1::WorkRequest request_;
    std::deque<v1::WorkResponse> queue_;
    std::optional<absl::Status> ending_;
  };

  grpc::ServerBidiReactor<v1::WorkRequest, v1::WorkResponse>* Work(
      grpc::CallbackServerContext* /*context*/) override {
    return new Stream(*this);
  }

  void Acknowledge() const {
    if (!acknowledging || stream == nullptr) return;
    v1::WorkResponse response;
    response.set_acknowledged(heard.outcomes_size());
    stream->Send(response);
  }

  bool Await(const std::function<bool()>& done) {
    return mutex.AwaitWithTimeout(absl::Condition(&done), kPatience);
  }

  absl::Mutex mutex;
  Stream* stream = nullptr;
  v1::WorkRequest heard;
  size_t largest_bytes = 0;
  bool acknowledging = false;

  int port = 0;
  std::unique_ptr<grpc::Server> server;
};

FakeCoordinator::FakeCoordinator() : service_(std::make_unique<Service>()) {
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &service_->port);
  builder.RegisterService(service_.get());
  service_->server = builder.BuildAndStart();
  CHECK(service_->server != nullptr);
}

FakeCoordinator::~FakeCoordinator() { service_->server->Shutdown(absl::ToChronoTime(absl::Now())); }

WorkerOptions FakeCoordinator::Options(uint32_t slots) const {
  return {.endpoint = {.address = absl::StrCat("127.0.0.1:", service_->port), .token = "any"},
          .slots = slots};
}

void FakeCoordinator::Send(const v1::WorkResponse& response) {
  const absl::MutexLock lock(&service_->mutex);
  ASSERT_TRUE(service_->Await([this] { return service_->stream != nullptr; }));
  service_->stream->Send(response);
}

void FakeCoordinator::Send(const std::string& text) {
  v1::WorkResponse response;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &response));
  Send(response);
}

void FakeCoordinator::HangUp(const absl::Status& status) {
  const absl::MutexLock lock(&service_->mutex);
  ASSERT_TRUE(service_->Await([this] { return service_->stream != nullptr; }));
  service_->stream->End(status);
  service_->heard.Clear();
}

void FakeCoordinator::AcknowledgeAll() {
  const absl::MutexLock lock(&service_->mutex);
  service_->acknowledging = true;
  service_->Acknowledge();
}

v1::WorkRequest FakeCoordinator::Await(const std::function<bool(const v1::WorkRequest&)>& done) {
  const absl::MutexLock lock(&service_->mutex);
  EXPECT_TRUE(service_->Await([&] { return done(service_->heard); }))
      << "heard only: " << service_->heard.ShortDebugString().substr(0, 2 * kKiB);
  return service_->heard;
}

v1::WorkRequest FakeCoordinator::AwaitHello() { return Await(&v1::WorkRequest::has_hello); }

v1::WorkRequest FakeCoordinator::AwaitGoodbye() { return Await(&v1::WorkRequest::goodbye); }

v1::Outcome FakeCoordinator::AwaitOutcome(uint64_t attempt_id) {
  v1::Outcome found;
  Await([&](const v1::WorkRequest& heard) {
    for (const v1::Outcome& outcome : heard.outcomes()) {
      if (outcome.attempt_id() == attempt_id) found = outcome;
    }
    return found.attempt_id() == attempt_id;
  });
  return found;
}

size_t FakeCoordinator::largest_request_bytes() const {
  const absl::MutexLock lock(&service_->mutex);
  return service_->largest_bytes;
}

v1::WorkResponse Tasks(const std::string& handler, uint64_t first_id,
                       const std::vector<std::string>& inputs) {
  v1::WorkResponse response;
  v1::Batch& batch = *response.add_batches();
  batch.set_handler(handler);
  batch.set_group_id(7);
  for (const std::string& input : inputs) {
    v1::Assignment& task = *batch.add_tasks();
    task.set_index(first_id - 1);
    task.set_attempt_id(first_id++);
    task.mutable_input()->set_data(input);
  }
  return response;
}

}  // namespace towline::testing
