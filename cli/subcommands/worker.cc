#include "worker/worker.h"

#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/probe.h"
#include "cli/subcommands/worker_flags.h"
#include "common/status.h"
#include "worker/command.h"

namespace towline::cli {
namespace {

class RunWorker final : public Subcommand {
 public:
  Help help() const override {
    return {"worker", "Run a worker", "",
            "It keeps trying until the coordinator is there. SIGTERM or Ctrl-C drains it, and a\n"
            "second signal stops it at once. Neither costs a task a retry.\n\n"
            "A command with --resource gpu=N gets N GPUs to itself, as $CUDA_VISIBLE_DEVICES. If\n"
            "that is set here, the worker uses no others.\n\n"
            "Example:\n"
            "  towline worker --exec --slots 8 --label gpu=a100 --resource licence=2\n"
            "  towline worker --exec --gpus 0,1\n"};
  }

  void Declare(Flags& flags) override {
    flags.Switch("--exec", exec_, "Run commands: any client can then run anything as this user");
    flags.Value("--gpus", "LIST", gpus_, "GPUs for commands, as in 0,1 ($CUDA_VISIBLE_DEVICES)");
    flags.Value("--probe-socket", "PATH", probe_path_, "Answer `towline probe` on this socket");
    worker_.Declare(flags);
  }

  absl::StatusOr<int> Run() override {
    CatchSignals(2);
    if (!exec_ && !gpus_.empty()) return absl::InvalidArgumentError("--gpus needs --exec");
    TOWLINE_ASSIGN_OR_RETURN(const Gpus gpus,
                             exec_ ? ChooseGpus(gpus_, worker_.options.resources) : Gpus());
    Worker worker(worker_.Complete());
    if (exec_) TOWLINE_RETURN_IF_ERROR(HandleCommands(worker, gpus));
    std::unique_ptr<ProbeSocket> probe;
    if (!probe_path_.empty()) {
      const auto check = [&worker] { return worker.WaitUntilConnected(absl::ZeroDuration()); };
      TOWLINE_ASSIGN_OR_RETURN(probe, ProbeSocket::Listen(probe_path_, check));
    }
    TOWLINE_RETURN_IF_ERROR(worker.Start());
    Note(absl::StrCat("worker ", worker.name(), " has ", Count(worker.slots(), "slot"),
                      gpus.ids.empty() ? ""
                                       : absl::StrCat(" and ", Count(gpus.ids.size(), "GPU"), " (",
                                                      absl::StrJoin(gpus.ids, ","), ")"),
                      exec_ ? ", and runs commands" : "; it runs commands only with --exec"));

    const SignalThread signals([&](int count) {
      const absl::Duration grace = count == 1 ? worker_.signal_grace() : absl::ZeroDuration();
      worker.Drain(grace);
      Note(count == 1 ? DrainingNote(grace) : "stopping");
    });
    TOWLINE_RETURN_IF_ERROR(worker.Wait());
    return kExitOk;
  }

 private:
  WorkerFlags worker_;
  bool exec_ = false;
  std::string gpus_;
  std::string probe_path_;
};

}  // namespace

std::unique_ptr<Subcommand> WorkerSubcommand() { return std::make_unique<RunWorker>(); }

}  // namespace towline::cli
