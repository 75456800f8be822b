#include "worker/python/host.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "worker/python/actor.h"
#include "worker/python/loan.h"
#include "worker/runtime/attempt.h"

namespace towline::python {
namespace {

absl::Status RunCall(const HostOptions& host, internal::Attempt& attempt) {
  while (true) {
    if (attempt.delegate == nullptr) {
      TOWLINE_ASSIGN_OR_RETURN(const Context context,
                               Context::Parse(attempt.shared(), host.python));
      TOWLINE_ASSIGN_OR_RETURN(auto lent, host.processes->Borrow(context, attempt));
      attempt.delegate = std::make_unique<Loan>(host, context, std::move(lent));
    }
    Loan& loan = static_cast<Loan&>(*attempt.delegate);
    const Loan::End end = loan.Run(attempt);
    if (end == Loan::End::kUnstarted) {
      attempt.delegate = nullptr;
      continue;
    }
    if (loan.context().role == Role::kCall) return absl::OkStatus();
    if (end == Loan::End::kReturned) return Actor::Live(host, attempt, loan);
    loan.process()->AwaitExit();
    return absl::OkStatus();
  }
}

}  // namespace

absl::Status HandleCalls(Worker& worker, HostOptions options) {
  options.worker = &worker;
  const auto handler = [host = std::move(options)](TaskContext& context) {
    const absl::Status status = RunCall(host, static_cast<internal::Attempt&>(context));
    if (status.ok()) return absl::OkStatus();
    return absl::UnknownError(absl::StrCat("the worker cannot run the call: ", status.message()));
  };
  return worker.Register(kHandler, handler, {.stream_input = true}, std::source_location(),
                         /*reserved=*/true);
}

}  // namespace towline::python
