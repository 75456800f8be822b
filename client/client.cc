#include "client/client.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/backend.h"
#include "client/listener.h"
#include "client/map.h"
#include "client/promises.h"
#include "client/reader.h"
#include "client/requests.h"
#include "client/submitter.h"
#include "common/limits.h"
#include "common/text.h"

namespace towline {
namespace {

using client_internal::Backend;
using client_internal::Inputs;
using client_internal::Promises;
using client_internal::RawResult;
using client_internal::Recipe;
using client_internal::Session;
using client_internal::Submitter;
using client_internal::WriteGroup;

// A call with many inputs hands them to the session in stretches, so that the first tasks run while
// it prepares the rest.
constexpr size_t kStretchInputs = 1024;
constexpr size_t kStretchBytes = 256 * kKiB;

// A Map of a list holds all results in the end, so it can run far ahead of a slow task.
constexpr size_t kListMapPending = size_t{1} << 20;
constexpr size_t kListMapPendingBytes = 1024 * kMiB;

constexpr uint32_t kPageSize = 1000;

class Stretch {
 public:
  // Counts an input, and returns whether more belong with it.
  bool Continues(const Input& input, bool last) {
    bytes_ += input.size_bytes();
    if (!last && ++inputs_ < kStretchInputs && bytes_ < kStretchBytes) return true;
    *this = {};
    return false;
  }

 private:
  size_t inputs_ = 0;
  size_t bytes_ = 0;
};

AnyFuture FailedFuture(Submitter& submitter, const GroupRef& group, const absl::Status& status) {
  auto promises = std::make_shared<Promises>(submitter.backend(), group, false);
  const Session::Lock lock(submitter.session());
  promises->Refuse(status);
  if (submitter.CheckOpen().ok()) submitter.tracker().Refuse(promises, 0, status);
  return {std::move(promises), 0};
}

// Passes the future of each task that it adds to `sink`, until the first error.
absl::Status AddTasks(Submitter& submitter, const GroupRef& group, absl::string_view handler,
                      Inputs inputs, const SubmitOptions& options, bool wants_results,
                      absl::FunctionRef<void(AnyFuture)> sink) {
  const bool keyed = !options.keys.empty();
  if (keyed && options.keys.size() != inputs.count) {
    return absl::InvalidArgumentError(absl::StrCat("there are ", options.keys.size(), " keys for ",
                                                   inputs.count, " inputs; give one for each"));
  }
  Backend& backend = *submitter.backend();
  TOWLINE_ASSIGN_OR_RETURN(const Recipe recipe, MakeRecipe(backend, group, handler, options));
  client_internal::Submission submission = {.recipe = recipe, .wants_result = wants_results};
  Stretch stretch;
  for (size_t i = 0; i < std::max<size_t>(inputs.count, 1); ++i) {
    const bool last = i + 1 >= inputs.count;
    Input input = inputs.count == 0 ? Input("") : inputs.next();
    submission.input = inputs.count == 0 ? nullptr : &input;
    submission.key = keyed ? &options.keys[i] : nullptr;
    if (options.first_index.has_value()) submission.index = *options.first_index + i;
    submission.seal = options.seal && last;
    const bool more = stretch.Continues(input, last);
    TOWLINE_RETURN_IF_ERROR(PrepareInput(backend, input, submission.key, options.deadline));
    // The coordinator can object to one task of many for its key, index or blob.
    const bool apart = keyed || options.first_index.has_value() || options.seal || !wants_results ||
                       (!input.is_plain() && input.packet().has_blob());

    Session::Lock lock(submitter.session());
    TOWLINE_RETURN_IF_ERROR(submitter.AwaitRoom(lock, options.deadline));
    if (apart && submission.company == 0) submission.company = submitter.NewCompany();
    sink(submitter.Add(group, submission));
    if (more) lock.ExpectMore();
  }
  return absl::OkStatus();
}

// Fills in a CancelRequest or a RetryRequest.
template <typename Request>
absl::Status WriteSelection(const GroupRef& group, const std::vector<uint64_t>& indices,
                            Request& request) {
  request.set_request_id(RandomId());
  TOWLINE_RETURN_IF_ERROR(WriteGroup(group, *request.mutable_group()));
  return client_internal::WriteIndices(indices, *request.mutable_indices());
}

// Repeats `call`, whose request is `request`, for each page. `take` returns the next page's token.
template <typename Request>
absl::Status ReadPages(Session& session, const v1::Call& call, Request& request,
                       absl::Time deadline, absl::FunctionRef<std::string(const v1::Reply&)> take) {
  request.set_page_size(kPageSize);
  do {
    TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, session.Invoke(call, deadline));
    request.set_page_token(take(reply));
  } while (!request.page_token().empty());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Client> Client::Connect(absl::string_view address, ClientOptions options) {
  return Connect(Endpoint{.address = std::string(address)}, std::move(options));
}

absl::StatusOr<Client> Client::Connect(const Endpoint& endpoint, ClientOptions options) {
  TOWLINE_ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel, Channel::Create(endpoint));
  const std::string& address = channel->endpoint().address;
  const absl::Duration timeout = options.connect_timeout;
  const absl::Time deadline = absl::Now() + timeout;
  Client client(channel, std::move(options));

  // A call without patience fails with its connection, and the next tries the next address.
  v1::Call probe;
  probe.mutable_list_workers()->set_page_size(1);
  absl::Status status;
  for (auto others = std::ranges::count(address, ','); others >= 0; --others) {
    status = client.submitter_->session().Invoke(probe, deadline, absl::ZeroDuration()).status();
    if (!absl::IsUnavailable(status)) break;
  }
  if (absl::IsDeadlineExceeded(status)) {
    return absl::UnavailableError(absl::StrCat("no answer from a coordinator at ", address,
                                               " within ", absl::FormatDuration(timeout)));
  }
  TOWLINE_RETURN_IF_ERROR(status);
  return client;
}

Client::Client(std::shared_ptr<Channel> channel, ClientOptions options)
    : submitter_(std::make_shared<Submitter>(
          std::make_shared<Backend>(std::move(channel), std::move(options)))) {}

Client& Client::operator=(Client&& other) noexcept {
  Client old(std::move(other));
  std::swap(submitter_, old.submitter_);
  return *this;
}

Client::~Client() {
  if (submitter_ == nullptr) return;
  const absl::Status status = Close();
  LOG_IF(WARNING, !status.ok()) << "closing the client: " << status;
}

absl::Status Client::Close(absl::Time deadline) { return submitter_->Close(deadline); }

const std::shared_ptr<Backend>& Client::backend() const { return submitter_->backend(); }

Blobs& Client::blobs() { return backend()->blobs; }

absl::StatusOr<size_t> Client::CommonLength(std::initializer_list<size_t> lengths) {
  const auto [shortest, longest] = std::minmax(lengths);
  if (shortest == longest) return shortest;
  return absl::InvalidArgumentError(absl::StrCat("the lists of a Map must be of equal length, not ",
                                                 absl::StrJoin(lengths, ", ")));
}

absl::Status Client::MapInto(absl::string_view handler, Inputs inputs, const SubmitOptions& options,
                             absl::FunctionRef<void(const RawResult&)> sink) {
  const client_internal::MapEnds map =
      OpenMap(handler, options,
              {.max_pending = kListMapPending, .max_pending_bytes = kListMapPendingBytes});
  const auto take = [&]() -> absl::StatusOr<bool> {
    TOWLINE_ASSIGN_OR_RETURN(const RawResult raw, map.results->Next(options.deadline));
    if (raw.message != nullptr) sink(raw);
    return raw.message != nullptr;
  };
  Stretch stretch;
  for (size_t i = 0; i < inputs.count; ++i) {
    Input input = inputs.next();
    const bool more = stretch.Continues(input, i + 1 == inputs.count);
    TOWLINE_RETURN_IF_ERROR(map.inputs->Push(std::move(input), nullptr, more));
    while (map.inputs->Full() || (!more && map.results->Ready())) {
      TOWLINE_RETURN_IF_ERROR(take().status());
    }
  }
  map.inputs->Finish();
  for (bool taken = true; taken;) {
    TOWLINE_ASSIGN_OR_RETURN(taken, take());
  }
  return absl::OkStatus();
}

client_internal::MapEnds Client::OpenMap(absl::string_view handler, const SubmitOptions& options,
                                         const MapOptions& map_options) {
  return client_internal::StartMap(submitter_, handler, options, map_options);
}

std::unique_ptr<client_internal::Source> Client::OpenSource(const GroupRef& group,
                                                            const WaitOptions& options) {
  const std::shared_ptr<Backend>& backend = submitter_->backend();
  auto reader = std::make_unique<client_internal::Reader>(
      backend, client_internal::Reader::Options{
                   .leave_blobs = options.leave_blobs,
                   .deadline = options.deadline,
                   .on_block = options.on_block ? options.on_block : backend->options.on_block});
  reader->Read(group, options);
  return reader;
}

AnyFuture Client::SubmitOne(const GroupRef& group, absl::string_view handler, Input input,
                            const SubmitOptions& options) {
  std::optional<AnyFuture> future;
  const auto next = [&input] { return std::move(input); };
  const absl::Status status = AddTasks(*submitter_, group, handler, {1, next}, options, true,
                                       [&future](AnyFuture added) { future = std::move(added); });
  return status.ok() ? *std::move(future) : FailedFuture(*submitter_, group, status);
}

std::vector<AnyFuture> Client::SubmitAll(const GroupRef& group, absl::string_view handler,
                                         Inputs inputs, const SubmitOptions& options) {
  std::vector<AnyFuture> futures;
  if (inputs.count == 0) return futures;
  futures.reserve(inputs.count);
  const absl::Status status =
      AddTasks(*submitter_, group, handler, inputs, options, true,
               [&futures](AnyFuture added) { futures.push_back(std::move(added)); });
  if (!status.ok()) futures.resize(inputs.count, FailedFuture(*submitter_, group, status));
  return futures;
}

absl::StatusOr<std::vector<v1::TaskRef>> Client::EnqueueAll(const GroupRef& group,
                                                            absl::string_view handler,
                                                            Inputs inputs,
                                                            const SubmitOptions& options) {
  std::vector<AnyFuture> futures;
  TOWLINE_RETURN_IF_ERROR(
      AddTasks(*submitter_, group, handler, inputs, options, false,
               [&futures](AnyFuture added) { futures.push_back(std::move(added)); }));
  std::vector<v1::TaskRef> tasks;
  tasks.reserve(futures.size());
  for (const AnyFuture& future : futures) {
    TOWLINE_ASSIGN_OR_RETURN(tasks.emplace_back(), future.Accepted(options.deadline));
  }
  tasks.resize(inputs.count);  // A call without inputs had a future, but has no task.
  return tasks;
}

void Client::Abandon(const AnyFuture& future) {
  const Session::Lock lock(submitter_->session());
  future.promises_->Abandon(future.slot_);
}

absl::Status Client::TakeUntoldError(const GroupRef& group) {
  const Session::Lock lock(submitter_->session());
  return submitter_->tracker().TakeUntoldError(&group);
}

absl::Status Client::Drain(absl::Time deadline) {
  const client_internal::Blocking blocking(submitter_->backend()->options.on_block);
  Session::Lock lock(submitter_->session());
  TOWLINE_RETURN_IF_ERROR(submitter_->tracker().AwaitAll(lock, deadline));
  return submitter_->tracker().TakeUntoldError(nullptr);
}

std::vector<std::string> Client::groups() const {
  const Session::Lock lock(submitter_->session());
  return submitter_->groups();
}

absl::StatusOr<uint64_t> Client::Cancel(const GroupRef& group, const std::vector<uint64_t>& indices,
                                        absl::Time deadline) {
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(WriteSelection(group, indices, *call.mutable_cancel()));
  TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, submitter_->session().Invoke(call, deadline));
  return reply.cancel().cancelled();
}

absl::StatusOr<bool> Client::Cancel(const AnyFuture& future, absl::Time deadline) {
  TOWLINE_ASSIGN_OR_RETURN(const v1::TaskRef task, future.Accepted(deadline));
  if (future.ready()) return false;  // An anonymous group may have forgotten the task.
  TOWLINE_ASSIGN_OR_RETURN(const uint64_t cancelled,
                           Cancel(GroupRef::Id(task.group_id()), {task.index()}, deadline));
  return cancelled > 0;
}

absl::StatusOr<uint64_t> Client::Retry(const GroupRef& group, const std::vector<uint64_t>& indices,
                                       absl::Time deadline) {
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(WriteSelection(group, indices, *call.mutable_retry()));
  TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, submitter_->session().Invoke(call, deadline));
  return reply.retry().retried();
}

absl::Status Client::Release(const GroupRef& group, absl::Time deadline) {
  v1::Call call;
  call.mutable_release()->set_request_id(RandomId());
  TOWLINE_RETURN_IF_ERROR(WriteGroup(group, *call.mutable_release()->mutable_group()));
  absl::Status status = submitter_->session().Invoke(call, deadline).status();
  if (status.ok() || absl::IsNotFound(status)) {
    const Session::Lock lock(submitter_->session());
    submitter_->ForgetGroup(group);
  }
  return status;
}

absl::StatusOr<v1::GroupInfo> Client::GetGroup(const GroupRef& group, absl::Time deadline) {
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(WriteGroup(group, *call.mutable_get_group()->mutable_group()));
  TOWLINE_ASSIGN_OR_RETURN(const v1::Reply reply, submitter_->session().Invoke(call, deadline));
  return reply.get_group().group();
}

absl::StatusOr<std::vector<v1::GroupInfo>> Client::ListGroups(absl::Time deadline) {
  std::vector<v1::GroupInfo> groups;
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(ReadPages(submitter_->session(), call, *call.mutable_list_groups(),
                                    deadline, [&groups](const v1::Reply& reply) {
                                      const auto& page = reply.list_groups().groups();
                                      groups.insert(groups.end(), page.begin(), page.end());
                                      return reply.list_groups().next_page_token();
                                    }));
  return groups;
}

absl::StatusOr<std::vector<v1::WorkerInfo>> Client::ListWorkers(absl::Time deadline) {
  std::vector<v1::WorkerInfo> workers;
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(ReadPages(submitter_->session(), call, *call.mutable_list_workers(),
                                    deadline, [&workers](const v1::Reply& reply) {
                                      const auto& page = reply.list_workers().workers();
                                      workers.insert(workers.end(), page.begin(), page.end());
                                      return reply.list_workers().next_page_token();
                                    }));
  return workers;
}

absl::Status Client::DrainWorker(absl::string_view name, absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(client_internal::CheckName("the worker's name", name));
  v1::Call call;
  call.mutable_drain_worker()->set_name(std::string(name));
  return submitter_->session().Invoke(call, deadline).status();
}

absl::Status Client::Publish(absl::string_view topic, Input event, const PublishOptions& options) {
  client_internal::Outlet& outlet = backend()->outlet;
  return outlet.Publish(outlet.own_account(), topic, event, options);
}

absl::Status Client::Flush(absl::Time deadline) {
  client_internal::Outlet& outlet = backend()->outlet;
  return outlet.Flush(*outlet.own_account(), deadline);
}

const std::string& Client::publisher_id() const { return backend()->outlet.id(); }

absl::StatusOr<std::unique_ptr<client_internal::EventSource>> Client::Listen(
    const std::vector<std::string>& globs, const SubscribeOptions& options) {
  return client_internal::Listen(backend(), globs, options);
}

absl::Status Client::ConfigureTopic(absl::string_view topic, const TopicOptions& options,
                                    absl::Time deadline) {
  return backend()->outlet.Configure(topic, options, deadline);
}

absl::Status Client::DeleteTopic(absl::string_view topic, absl::Time deadline) {
  TOWLINE_RETURN_IF_ERROR(client_internal::CheckName("the topic", topic));
  v1::Call call;
  call.mutable_delete_topic()->set_topic(std::string(topic));
  return submitter_->session().Invoke(call, deadline).status();
}

absl::StatusOr<std::vector<v1::TopicInfo>> Client::ListTopics(absl::Time deadline) {
  std::vector<v1::TopicInfo> topics;
  v1::Call call;
  TOWLINE_RETURN_IF_ERROR(ReadPages(submitter_->session(), call, *call.mutable_list_topics(),
                                    deadline, [&topics](const v1::Reply& reply) {
                                      const auto& page = reply.list_topics().topics();
                                      topics.insert(topics.end(), page.begin(), page.end());
                                      return reply.list_topics().next_page_token();
                                    }));
  return topics;
}

}  // namespace towline
