// Protobuf messages as values, tasks that wait for other tasks, and tasks that make tasks.

#include <google/protobuf/wrappers.pb.h>

#include <iostream>

#include "common/status.h"
#include "server/embedded/embedded.h"

namespace {

using Number = google::protobuf::Int64Value;

Number Make(int64_t value) {
  Number number;
  number.set_value(value);
  return number;
}

// While it waits for its children, a task gives up its slot, so one slot is enough.
absl::StatusOr<Number> Fibonacci(const Number& n, towline::TaskContext& task) {
  if (n.value() < 2) return n;
  const auto first = task.Submit<Number>("fibonacci", Make(n.value() - 1));
  const auto second = task.Submit<Number>("fibonacci", Make(n.value() - 2));
  TOWLINE_ASSIGN_OR_RETURN(const Number a, first.Wait().ToStatusOr());
  TOWLINE_ASSIGN_OR_RETURN(const Number b, second.Wait().ToStatusOr());
  return Make(a.value() + b.value());
}

// Adds the outputs of the tasks that this one depends on to its input.
absl::StatusOr<Number> Sum(Number sum, towline::TaskContext& task) {
  for (size_t i = 0; i < task.dependency_count(); ++i) {
    TOWLINE_ASSIGN_OR_RETURN(const Number term, task.DependencyOutput<Number>(i));
    sum.set_value(sum.value() + term.value());
  }
  return sum;
}

absl::Status RegisterHandlers(towline::Worker& worker) {
  absl::Status status = worker.Handle<Number, Number>("fibonacci", Fibonacci);
  status.Update(worker.Handle<Number, Number>("sum", Sum));
  return status;
}

absl::Status RunWorkflow() {
  TOWLINE_ASSIGN_OR_RETURN(const auto pool, towline::Embedded::Start({.worker = {.slots = 1},
                                                                      .setup = RegisterHandlers}));
  towline::Client& client = pool->client();

  const auto nine = client.Submit<Number>("terms", "fibonacci", Make(9));
  const auto ten = client.Submit<Number>("terms", "fibonacci", Make(10));
  const towline::Result<Number> sum =
      client.Launch<Number>("sum", Make(0), {.dependencies = {nine, ten}});
  if (sum.ok()) std::cout << "fibonacci(9) + fibonacci(10) = " << sum->value() << "\n";
  return sum.status();
}

}  // namespace

int main() {
  const absl::Status status = RunWorkflow();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
