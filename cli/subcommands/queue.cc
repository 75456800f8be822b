// `towline queue` and its actions.

#include "client/queue/queue.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cli/connect/connection.h"
#include "cli/input/items.h"
#include "cli/output/describe.h"
#include "cli/output/printer.h"
#include "cli/pipeline/run.h"
#include "cli/shell/signals.h"
#include "cli/shell/subcommand.h"
#include "cli/shell/terminal.h"
#include "cli/subcommands/actions.h"
#include "cli/subcommands/queue_flags.h"
#include "client/queue/remote.h"
#include "common/file.h"
#include "common/status.h"

namespace towline::cli {
namespace {

// The most that a crash can make the next consumer print again.
constexpr uint64_t kPrintedItems = 1024;

// The items of a consumer that was killed wait this long for it.
constexpr absl::Duration kLease = absl::Seconds(10);

// An action on one queue.
class QueueAction : public Subcommand {
 public:
  explicit QueueAction(ConnectionFlags& connection) : connection_(connection) {}

  void Declare(Flags& flags) final {
    flags.Required("NAME", name_, "The queue: letters, digits and ._-/:");
    DeclareOwn(flags);
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() final {
    TOWLINE_RETURN_IF_ERROR(Check());
    const std::string& folder = connection_.data_folder;
    if (std::error_code error;
        starts_folder() && !folder.empty() && !std::filesystem::exists(folder, error)) {
      TOWLINE_RETURN_IF_ERROR(CreateFolder(folder));
    }
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_ASSIGN_OR_RETURN(const Queue queue, AttachQueue(connection->client(), name_));
    TOWLINE_RETURN_IF_ERROR(Act(connection->client(), queue));
    return exit_status_;
  }

 protected:
  virtual void DeclareOwn(Flags& /*flags*/) {}
  virtual absl::Status Check() const { return absl::OkStatus(); }

  // Whether it makes the folder of --data, if there is none.
  virtual bool starts_folder() const { return false; }

  // The queue may not exist.
  virtual absl::Status Act(Client& client, const Queue& queue) = 0;

  int exit_status_ = kExitOk;

 private:
  ConnectionFlags& connection_;
  std::string name_;
};

class Put final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"put", "Add items to a queue, and return once they are durable", "NAME [DATA]",
            "Without DATA, each line of stdin is an item, sent as it comes. It waits while the\n"
            "queue is full. The queue is made if need be.\n\n"
            "Example:\n"
            "  find . -name '*.jpg' | towline queue put photos --close\n"};
  }

 private:
  void DeclareOwn(Flags& flags) override {
    flags.Optional("DATA", data_, "One item");
    flags.Switch("--close", close_, "Close the queue afterwards");
    flags.Value("--writer", "NAME", writer_, "Finish as this one of its --writers afterwards");
    flags.Switch("-0,--null", nul_, "NUL, not newline, ends each item on stdin");
    flags.Value("--type", "TYPE", type_, "What the data is, such as application/json");
    flags.Switch("--timestamped", timestamped_, "Each item begins with its time, such as 12.25");
    flags.Value("--timeout", "TIME", timeout_, "Give up when there is no room for this long");
    new_queue_.Declare(flags);
  }

  bool starts_folder() const override { return true; }

  absl::Status Act(Client& client, const Queue& queue) override {
    TOWLINE_RETURN_IF_ERROR(new_queue_.Open(client, queue.name()));
    Producer producer = queue.NewProducer();
    const auto put = [&](std::string data) -> absl::Status {
      if (timestamped_ && absl::StripAsciiWhitespace(data).empty()) return absl::OkStatus();
      TOWLINE_ASSIGN_OR_RETURN(Packet packet, timestamped_ ? spec::StampLine(std::move(data))
                                                           : ToPacket(std::move(data)));
      if (!type_.empty()) packet.set_type(type_);
      const SharedPacket item = std::move(packet);
      return Await(queue, [&](absl::Time deadline) { return producer.Put(item, deadline); });
    };
    if (data_.empty()) NoteIfStdinIsTerminal();
    absl::Status status = data_.empty()
                              ? ReadItems(nul_ ? Separator::kNul : Separator::kLine, Latch(), put)
                              : put(data_);
    // The lines before a bad one are put all the same.
    if (status.ok() || absl::IsInvalidArgument(status)) {
      const absl::Status flushed =
          Await(queue, [&](absl::Time end) { return producer.Flush(end); });
      if (!flushed.ok()) status = flushed;
    }
    producer.Cancel();
    if (!status.ok() || (!close_ && writer_.empty())) return status;
    return queue.Close({.writer = close_ ? "" : writer_});
  }

  // Waits for room, until --timeout.
  absl::Status Await(const Queue& queue, absl::FunctionRef<absl::Status(absl::Time)> call) {
    const absl::Time start = absl::Now();
    absl::Status status = call(start + (told_ ? timeout_ : std::min(kStall, timeout_)));
    if (absl::IsDeadlineExceeded(status) && !told_ && kStall < timeout_) {
      const absl::StatusOr<v1::QueueInfo> info = queue.Info(absl::Now() + kTick);
      told_ = info.ok() && info->blocked_puts() > 0;
      if (told_) Note(absl::StrCat("the queue `", queue.name(), "` is full; waiting for room"));
      status = call(start + timeout_);
    }
    if (!absl::IsDeadlineExceeded(status)) return status;
    return absl::DeadlineExceededError(absl::StrCat(
        "the queue `", queue.name(), "` had no room within --timeout; not all items were put"));
  }

  std::string data_;
  bool close_ = false;
  std::string writer_;
  bool nul_ = false;
  std::string type_;
  bool timestamped_ = false;
  absl::Duration timeout_ = absl::InfiniteDuration();
  NewQueueFlags new_queue_;
  bool told_ = false;
};

class Get final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"get", "Take items from a queue, until it is closed and empty", "NAME",
            "Each item is a line, and leaves the queue once it is written, or through a pipe once\n"
            "it is read. The exit status is 1 if a writer of the queue failed. To run a command\n"
            "for each item and lose none, let `towline pipeline` read the queue: `| towline map`\n"
            "would empty it at once.\n\n"
            "Example:\n"
            "  towline queue get photos --count 10\n"};
  }

 private:
  void DeclareOwn(Flags& flags) override {
    flags.Value("--count", "N", left_, "Exit after N items");
    flags.Value("--timeout", "TIME", timeout_, "Exit when no item comes for this long");
    flags.Switch("--no-wait", no_wait_, "Exit when no item is waiting");
    flags.Switch("--peek", peek_, "Show the first items that wait, and leave them there");
    flags.Switch("--json", output_.json, "Print a JSON object for each item, one to a line");
    flags.Switch("-0,--null", output_.nul, "NUL, not newline, ends each item");
    flags.Switch("--raw", raw_, "Print only the data, with nothing after it");
  }

  absl::Status Check() const override {
    if (output_.json + raw_ + output_.nul <= 1) return absl::OkStatus();
    return absl::InvalidArgumentError("give only one of --json, --raw and -0");
  }

  absl::Status Act(Client& client, const Queue& queue) override {
    if (no_wait_ || peek_) {
      timeout_ = absl::ZeroDuration();
    } else if (absl::IsNotFound(queue.Info().status())) {
      TOWLINE_RETURN_IF_ERROR(OpenQueue(client, queue.name()).status());
      Note(absl::StrCat("there was no queue `", queue.name(), "`; made it, and waiting for items"));
    }
    CatchSignals(1);
    Consumer consumer = queue.NewConsumer({.lease = kLease, .leave_blobs = !output_.json});
    Printer printer(output_, client.blobs());
    const ReaderWatch reader;
    while (left_ > 0) {
      const absl::StatusOr<std::vector<Item>> items = NextItems(consumer);
      if (peek_ && absl::IsResourceExhausted(items.status())) {
        Note("there are more items than --peek can hold");
        break;
      }
      if (!items.ok() || items->empty()) return items.status();
      // One at a time, a reader such as `head` cannot take more than it wants.
      const bool one_by_one = reader.is_pipe() && !peek_;
      const size_t step = one_by_one ? 1 : items->size();
      for (size_t first = 0; first < items->size(); first += step) {
        const auto some = absl::MakeConstSpan(*items).subspan(first, step);
        for (const Item& item : some) TOWLINE_RETURN_IF_ERROR(Show(item, printer));
        TOWLINE_RETURN_IF_ERROR(printer.Flush());
        if (one_by_one) TOWLINE_RETURN_IF_ERROR(reader.AwaitRead());
        if (!peek_) TOWLINE_RETURN_IF_ERROR(consumer.Ack(some));
      }
      left_ -= items->size();
      absl::Status flushed;
      while (absl::IsDeadlineExceeded(flushed = consumer.Flush(absl::Now() + kTick))) {
        TOWLINE_RETURN_IF_ERROR(CheckSignal());
      }
      TOWLINE_RETURN_IF_ERROR(flushed);
    }
    return absl::OkStatus();
  }

  // Returns none at the end of the queue, or of the time-out.
  absl::StatusOr<std::vector<Item>> NextItems(Consumer& consumer) const {
    const absl::Time end = absl::Now() + timeout_;
    do {
      TOWLINE_RETURN_IF_ERROR(CheckSignal());
      TOWLINE_RETURN_IF_ERROR(CheckReader());
      absl::StatusOr<std::vector<Item>> items =
          consumer.GetBatch(std::min(left_, kPrintedItems), std::min(end, absl::Now() + kTick));
      if (!absl::IsDeadlineExceeded(items.status())) return items;
    } while (absl::Now() < end);
    return std::vector<Item>();
  }

  absl::Status Show(const Item& item, Printer& printer) {
    if (item.failure != nullptr) {
      exit_status_ = kExitTasksFailed;
      TOWLINE_RETURN_IF_ERROR(printer.AddFailure("a writer of the queue", *item.failure));
    }
    if (output_.json) return printer.Write(ToJson(item));
    if (item.failure != nullptr) return absl::OkStatus();
    return raw_ ? printer.AddData(*item.packet) : printer.AddLine(*item.packet);
  }

  uint64_t left_ = UINT64_MAX;
  absl::Duration timeout_ = absl::InfiniteDuration();
  bool no_wait_ = false;
  bool peek_ = false;
  bool raw_ = false;
  OutputFlags output_;
};

class Close final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"close", "Refuse further items, so that consumers come to an end", "NAME",
            "Example:\n  towline queue close photos\n"};
  }

 private:
  void DeclareOwn(Flags& flags) override {
    flags.Value("--writer", "NAME", options_.writer, "Only this one of its --writers has finished");
    flags.Switch("--discard", options_.discard, "Also drop every item");
  }

  absl::Status Act(Client& /*client*/, const Queue& queue) override {
    return queue.Close(options_);
  }

  CloseOptions options_;
};

class Create final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"create", "Make a queue, unless it is there", "NAME",
            "Example:\n  towline queue create frames --max-items 10 --drop-oldest\n"};
  }

 private:
  void DeclareOwn(Flags& flags) override { new_queue_.Declare(flags); }
  bool starts_folder() const override { return true; }

  absl::Status Act(Client& client, const Queue& queue) override {
    return new_queue_.Open(client, queue.name());
  }

  NewQueueFlags new_queue_;
};

class Reopen final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"reopen", "Let a closed queue take items again", "NAME",
            "Example:\n  towline queue reopen photos\n"};
  }

 private:
  absl::Status Act(Client& /*client*/, const Queue& queue) override { return queue.Reopen(); }
};

class Delete final : public QueueAction {
 public:
  using QueueAction::QueueAction;

  Help help() const override {
    return {"delete", "Drop a queue with its items", "NAME",
            "Example:\n  towline queue delete photos\n"};
  }

 private:
  absl::Status Act(Client& /*client*/, const Queue& queue) override { return queue.Delete(); }
};

class List final : public Subcommand {
 public:
  explicit List(ConnectionFlags& connection) : connection_(connection) {}

  Help help() const override {
    return {"list", "Show how full the queues are", "[NAME]",
            "Example:\n  towline queue list photos --json\n"};
  }

  void Declare(Flags& flags) override {
    flags.Optional("NAME", name_, "Only this queue");
    flags.Switch("--json", json_, "Print a JSON object for each queue, one to a line");
    connection_.DeclareWithData(flags);
  }

  absl::StatusOr<int> Run() override {
    TOWLINE_ASSIGN_OR_RETURN(const std::unique_ptr<Connection> connection,
                             Connection::Open(connection_));
    TOWLINE_ASSIGN_OR_RETURN(const std::vector<v1::QueueInfo> queues, Find(connection->client()));
    std::string objects;
    std::vector<std::vector<std::string>> rows = {
        {"QUEUE", "STATE", "WAITING", "OF", "LEASED", "PUT", "DROPPED", "DEAD", "CONSUMERS"}};
    for (const v1::QueueInfo& queue : queues) {
      objects += ToJson(queue);
      std::vector<std::string>& row =
          rows.emplace_back(std::vector{queue.name(), StateName(queue)});
      for (const uint64_t count :
           {queue.waiting(), queue.options().max_items(), queue.leased(), queue.put(),
            queue.dropped(), queue.dead(), uint64_t{queue.consumers()}}) {
        row.push_back(absl::StrCat(count));
      }
    }
    TOWLINE_RETURN_IF_ERROR(Print(json_ ? objects : FormatTable(rows)));
    return kExitOk;
  }

 private:
  absl::StatusOr<std::vector<v1::QueueInfo>> Find(Client& client) const {
    if (name_.empty()) return ListQueues(client);
    TOWLINE_ASSIGN_OR_RETURN(const Queue queue, AttachQueue(client, name_));
    TOWLINE_ASSIGN_OR_RETURN(v1::QueueInfo info, queue.Info());
    return std::vector{std::move(info)};
  }

  ConnectionFlags& connection_;
  std::string name_;
  bool json_ = false;
};

class Queues final : public WithActions {
 public:
  Help help() const override {
    return {
        "queue", "Put lines into a durable queue, and get them out",
        "put | get | close | reopen | create | list | delete NAME",
        "Each item goes to one consumer. `towline queue ACTION --help` lists an action's flags.\n\n"
        "Example:\n"
        "  seq 3 | towline queue put numbers --close\n"
        "  towline queue get numbers\n"};
  }

  std::vector<std::unique_ptr<Subcommand>> Actions() override {
    return Make<Put, Get, Close, Reopen, Create, List, Delete>();
  }
};

}  // namespace

std::unique_ptr<Subcommand> QueueSubcommand() { return std::make_unique<Queues>(); }

}  // namespace towline::cli
