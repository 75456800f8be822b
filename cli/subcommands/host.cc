#include "worker/python/host.h"

#include <glog/logging.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/worker_flags.h"
#include "common/status.h"
#include "worker/machine/cpus.h"
#include "worker/machine/gpus.h"

namespace towline::cli {
namespace {

// Gives the numerical libraries of each process its share of the CPUs, unless the user has chosen.
// Most of them follow OpenMP's variable if they lack their own.
std::map<std::string, std::string> ThreadVariables(uint32_t processes) {
  std::map<std::string, std::string> variables;
  if (processes == 0 || !GetEnv("OMP_NUM_THREADS").empty()) return variables;
  for (const char* library : {"OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR"}) {
    const std::string name = absl::StrCat(library, "_NUM_THREADS");
    if (GetEnv(name.c_str()).empty()) {
      variables[name] = absl::StrCat(std::max(UsableCpus() / processes, 1U));
    }
  }
  return variables;
}

class RunHost final : public Subcommand {
 public:
  Help help() const override {
    return {"host", "Serve Python Executors (the Python package runs this)", "-- PYTHON...",
            "Any client can run any code as this user. SIGTERM drains it, and SIGUSR2 stops it at\n"
            "once. With --embedded it passes Ctrl-C on to the calls, and dies when stdin ends.\n\n"
            "Example:\n"
            "  python -m towline.worker --pickle   # starts `towline host`\n"};
  }

  void Declare(Flags& flags) override {
    worker_.Declare(flags);
    flags.Value("--python", "VERSION", host_.python, "That of PYTHON, such as cpython-3.13");
    flags.Value("--gpus", "LIST", gpus_, "GPUs for calls, as in 0,1 ($CUDA_VISIBLE_DEVICES)");
    flags.Switch("--embedded", host_.embedded, "Serve only the parent process");
    flags.Switch("--no-capture", processes_.captures, "Let calls print here, not at their caller",
                 false);
    flags.Rest(processes_.command);
  }

  absl::StatusOr<int> Run() override {
    if (processes_.command.empty()) return absl::InvalidArgumentError("there is no Python to run");
    const SignalQueue signals({SIGTERM, SIGINT, SIGHUP, kDrainSignal, kStopSignal});
    if (host_.embedded) FLAGS_minloglevel = google::GLOG_ERROR;
    processes_.open_files = internal::MakeRoomForGuardians();

    WorkerOptions& options = worker_.options;
    options.max_parked_alike = options.slots;
    processes_.variables = ThreadVariables(options.slots);
    TOWLINE_ASSIGN_OR_RETURN(const Gpus gpus, ChooseGpus(gpus_, options.resources));
    TOWLINE_ASSIGN_OR_RETURN(host_.endpoint, ResolveEndpoint(options.endpoint));
    host_.adoption_grace = options.adoption_grace;
    host_.processes = std::make_shared<python::ProcessPool>(processes_, options.slots, gpus);
    if (host_.embedded) TOWLINE_RETURN_IF_ERROR(host_.processes->StartSpare());
    Worker worker(worker_.Complete());
    TOWLINE_RETURN_IF_ERROR(python::HandleCalls(worker, host_));
    TOWLINE_RETURN_IF_ERROR(worker.Start());
    if (!host_.embedded) {
      Note(absl::StrCat("worker ", worker.name(), " has ", Count(worker.slots(), "slot"),
                        ", and serves Executors"));
    }

    Latch ended;
    const std::jthread lifeline([&] {
      if (host_.embedded && ended.AwaitEndOfStdin()) raise(SIGKILL);
    });
    const std::jthread listener([&] {
      while (ended.AwaitReadable(signals.fd())) OnSignal(signals.Take(), worker);
    });
    const absl::Status status = worker.Wait();
    ended.Set();
    if (!status.ok()) return absl::AbortedError(status.message());
    return kExitOk;
  }

 private:
  // A shutdown signals the supervisor too, which passes that on. So no second signal means more.
  void OnSignal(int number, Worker& worker) const {
    if (number == SIGINT && host_.embedded) return host_.processes->Interrupt();
    worker.Drain(number == kStopSignal ? absl::ZeroDuration() : worker_.signal_grace());
  }

  WorkerFlags worker_;
  std::string gpus_;
  python::HostOptions host_;
  python::ProcessOptions processes_;
};

}  // namespace

std::unique_ptr<Subcommand> HostSubcommand() { return std::make_unique<RunHost>(); }

}  // namespace towline::cli
