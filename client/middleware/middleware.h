// A middleware, and the ways to make one out of others.

#ifndef TOWLINE_CLIENT_MIDDLEWARE_MIDDLEWARE_H_
#define TOWLINE_CLIENT_MIDDLEWARE_MIDDLEWARE_H_

#include <concepts>
#include <coroutine>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/middleware/context.h"
#include "common/status.h"

namespace towline::middleware {

namespace internal {

// Calls a user's function, which returns nothing or a status. An exception becomes a status.
template <typename Function, typename Argument>
absl::Status Call(Function& function, Argument& argument) {
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Function&, Argument&>>) {
      function(argument);
      return absl::OkStatus();
    } else {
      return function(argument);
    }
  } catch (...) {
    return CurrentException();
  }
}

// Lets a coroutine go on with a value, or leaves it suspended for good.
template <typename T>
class Unwrap : public std::suspend_always {
 public:
  explicit Unwrap(absl::StatusOr<T> value) : value_(std::move(value)) {}
  bool await_ready() const { return value_.ok(); }
  T await_resume() { return *std::move(value_); }

 private:
  absl::StatusOr<T> value_;
};

class Check : public std::suspend_always {
 public:
  explicit Check(bool ok) : ok_(ok) {}
  bool await_ready() const { return ok_; }

 private:
  bool ok_;
};

}  // namespace internal

// The return type of a middleware that is a coroutine. In its body:
//
//   co_yield {};            ends the front half. At most once.
//   co_await status;        ends the middleware with that error, unless it is OK.
//   co_await status_or;     the same, and gives the value.
//   co_return;              ends it early, and well.
//
// The two halves can run on different threads, so a mutex must not be held across the yield.
class [[nodiscard]] Halves {
 public:
  // NOLINTBEGIN(readability-convert-member-functions-to-static): the language calls these.
  struct promise_type {
    Halves get_return_object() { return Halves(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(std::suspend_always /*nothing*/) { return {}; }
    void return_void() {}
    void unhandled_exception() { status = CurrentException(); }

    internal::Check await_transform(const absl::Status& awaited) {
      status = awaited;
      return internal::Check(status.ok());
    }

    template <typename T>
    internal::Unwrap<T> await_transform(absl::StatusOr<T> awaited) {
      status = awaited.status();
      return internal::Unwrap<T>(std::move(awaited));
    }

    absl::Status status;
  };
  // NOLINTEND(readability-convert-member-functions-to-static)

  Halves(Halves&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Halves& operator=(Halves&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Halves() { Destroy(); }

 private:
  friend class Back;
  friend class Middleware;

  using Handle = std::coroutine_handle<promise_type>;

  explicit Halves(Handle handle = nullptr) : handle_(handle) {}

  // Runs the next half. The coroutine is destroyed unless it has yielded.
  absl::Status Resume();
  void Destroy() {
    if (handle_) std::exchange(handle_, nullptr).destroy();
  }

  Handle handle_;
};

// A back half that has yet to run, or none. It must not outlive its context. One that is dropped
// runs then, so that no error skips it, and an error of its own is logged.
class [[nodiscard]] Back {
 public:
  Back() = default;
  Back(Back&& other) noexcept = default;
  Back& operator=(Back&& other) noexcept {
    function_.swap(other.function_);
    std::swap(halves_.handle_, other.halves_.handle_);
    return *this;
  }
  ~Back() {
    if (!empty()) RunDropped();
  }

  bool empty() const { return !halves_.handle_; }

  // Leaves it empty. OK if it was.
  absl::Status Run();

 private:
  friend class Middleware;

  void RunDropped();

  // A lambda's captures are in the lambda, not in its coroutine, so it has to live as long.
  std::shared_ptr<const void> function_;
  Halves halves_;
};

// Made from any function of a `Context&` that returns void, absl::Status or Halves. An exception
// that it throws becomes UNKNOWN. Copies share the one function, which lives until the last of
// them, and the last back half, is gone.
class Middleware {
 public:
  template <std::invocable<Context&> Function>
  Middleware(Function function)  // NOLINT(google-explicit-constructor): `chain.Use(Learn)`.
      : yields_(std::same_as<std::invoke_result_t<Function&, Context&>, Halves>),
        function_(std::make_shared<Erased>([owned = std::make_shared<Function>(std::move(
                                                function))](Context& context, Halves& halves) {
          if constexpr (std::same_as<std::invoke_result_t<Function&, Context&>, Halves>) {
            const auto begin = [&](Context& given) { halves = (*owned)(given); };
            return internal::Call(begin, context);
          } else {
            return internal::Call(*owned, context);
          }
        })) {}

  // Whether it can have a back half.
  bool yields() const { return yields_; }

 private:
  friend absl::StatusOr<Back> Wrap(const Middleware& middleware, Context& context);

  // Runs a plain function, or makes a coroutine that has not started.
  using Erased = std::function<absl::Status(Context&, Halves&)>;

  absl::StatusOr<Back> Front(Context& context) const;

  bool yields_;
  std::shared_ptr<const Erased> function_;
};

// Runs the front half of `middleware` here and now, and returns its back half:
//
//   Back back = co_await Wrap(child, context);
//   ...
//   co_await back.Run();
inline absl::StatusOr<Back> Wrap(const Middleware& middleware, Context& context) {
  return middleware.Front(context);
}

// One middleware whose front runs these fronts in order, even in an async chain, and whose back
// runs their backs in reverse. After an error in a front, the earlier backs run at once.
Middleware Serial(std::vector<Middleware> middlewares);

// One middleware whose front runs these fronts at the same time, each on a thread of its own, and
// whose back does so with their backs. An error fails the step at once, which ends the others'
// waits.
Middleware Parallel(std::vector<Middleware> middlewares);

// Runs both halves on a context that came from elsewhere, and returns what they changed.
absl::StatusOr<v1::ContextChanges> RunDetached(const Middleware& middleware,
                                               const v1::ChainContext& context);

// Registers `middleware` with a towline::Worker, as the handler that Remote(client, name) calls.
template <typename Worker>
absl::Status Serve(Worker& worker, absl::string_view name, Middleware middleware) {
  return worker.template Handle<v1::ChainContext, v1::ContextChanges>(
      name, std::bind_front(RunDetached, std::move(middleware)));
}

}  // namespace towline::middleware

#endif  // TOWLINE_CLIENT_MIDDLEWARE_MIDDLEWARE_H_
