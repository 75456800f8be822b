// By the time that a catch block runs, the frames of the throw are gone. But before it unwinds
// anything, the C++ runtime searches for a matching catch clause, and libstdc++ does so by asking
// each clause's std::type_info. So the first clause here names a type whose type_info is our own:
// asked whether it matches, it records the stack and says no. Unlike a replacement of __cxa_throw,
// this needs no linker flag, works with the static and the shared runtime, and does not see the
// exceptions that a handler catches itself.

#include "worker/runtime/exceptions.h"

#include <cxxabi.h>
#include <unwind.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <typeinfo>

#include "absl/base/attributes.h"
#include "absl/debugging/symbolize.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace towline::internal {
namespace {

struct Stack {
  std::array<uintptr_t, 64> return_addresses;
  size_t depth;
};

// Of the exception that is on its way to CatchExceptions.
thread_local Stack thrown_from;

void RecordStack() {
  thrown_from.depth = 0;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* /*unused*/) {
        const uintptr_t address = _Unwind_GetIP(frame);
        if (address == 0 || thrown_from.depth == thrown_from.return_addresses.size()) {
          return _URC_END_OF_STACK;
        }
        thrown_from.return_addresses[thrown_from.depth++] = address;
        return _URC_NO_REASON;
      },
      nullptr);
}

// Describes the recorded stack, without the runtime's frames above and the worker's below.
std::string TakeStackTrace() {
  if (thrown_from.depth == 0) RecordStack();  // Another runtime: the catch site has to do.
  std::string trace;
  for (size_t i = 0; i < thrown_from.depth; ++i) {
    // After a call that never returns, the return address belongs to the next function.
    const uintptr_t call = thrown_from.return_addresses[i] - 1;
    std::array<char, 1024> buffer;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the unwinder gives addresses as numbers.
    const bool named = absl::Symbolize(reinterpret_cast<void*>(call), buffer.data(), buffer.size());
    const absl::string_view name = named ? buffer.data() : "(unknown)";
    if (name == "__cxa_throw" || name == "__cxa_rethrow") {
      trace.clear();
    } else {
      absl::StrAppendFormat(&trace, "    at %s [%#x]\n", name, call);
    }
    if (absl::StrContains(name, "internal::CatchExceptions")) break;
  }
  thrown_from.depth = 0;
  return trace;
}

std::string CurrentExceptionType() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  if (type == nullptr) return "a foreign exception";
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr), &std::free);
  return name == nullptr ? type->name() : name.get();
}

}  // namespace

#ifdef __GLIBCXX__

// Never thrown. As its destructor is not defined, the compiler leaves its type_info to us.
struct ThrowProbe {
  virtual ~ThrowProbe();
};

struct ThrowProbeType : std::type_info {
  ThrowProbeType() noexcept : std::type_info("N7towline8internal10ThrowProbeE") {}

  bool __do_catch(const std::type_info* /*thrown_type*/, void** /*thrown*/,
                  unsigned /*pointer_depth*/) const override {
    RecordStack();
    return false;
  }
};

// The label is the mangled name of `typeid(ThrowProbe)`.
ThrowProbeType throw_probe_type asm("_ZTIN7towline8internal10ThrowProbeE");

#else

struct ThrowProbe {};

#endif

ABSL_ATTRIBUTE_NOINLINE absl::Status CatchExceptions(absl::FunctionRef<absl::Status()> function,
                                                     std::string& stack_trace) {
  std::string message;
  try {
    return function();
  } catch (const ThrowProbe&) {
    std::terminate();
  } catch (const std::exception& exception) {
    message = absl::StrCat(CurrentExceptionType(), ": ", exception.what());
  } catch (const std::string& text) {
    message = text;
  } catch (const char* text) {
    message = std::string(absl::NullSafeStringView(text));
  } catch (...) {
    message = absl::StrCat("an exception of type ", CurrentExceptionType());
  }
  stack_trace = TakeStackTrace();
  return absl::UnknownError(message);
}

}  // namespace towline::internal
