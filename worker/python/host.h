// The host: a worker that serves Python Executors. It runs none of their code itself, and passes
// each call to a process of the call's Executor. So the stream is answered whatever a call does, a
// crash is known to be the fault of one call, and a time-out can be enforced.

#ifndef TOWLINE_WORKER_PYTHON_HOST_H_
#define TOWLINE_WORKER_PYTHON_HOST_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/endpoint.h"
#include "worker/python/process_pool.h"
#include "worker/worker.h"

namespace towline::python {

struct HostOptions {
  std::shared_ptr<ProcessPool> processes;

  // The version of their interpreter, such as "cpython-3.13".
  std::string python;

  // The worker ends with its one Executor, so a success need not wait for signs of a shutdown.
  bool embedded = false;

  // The worker's own, for its actors and for nested calls. The first is resolved.
  Endpoint endpoint;
  absl::Duration adoption_grace;

  const Worker* worker = nullptr;  // HandleCalls sets it.
};

// Gives `worker` the handler kHandler, and so lets its clients run any code as this user. Call it
// before Worker::Start. SIGPIPE must not end this process.
absl::Status HandleCalls(Worker& worker, HostOptions options);

}  // namespace towline::python

#endif  // TOWLINE_WORKER_PYTHON_HOST_H_
