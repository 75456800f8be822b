#include "tests/fuzz/input.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "common/time.h"
#include "tests/simulation/claim.h"
#include "tests/simulation/memory_store.h"
#include "tests/support/packing.h"

namespace towline::fuzz {
namespace {

template <typename T>
void Remember(std::deque<T>& known, T value) {
  known.push_front(std::move(value));
  if (known.size() > 6) known.pop_back();
}

}  // namespace

uint32_t Input::Below(size_t limit) {
  if (bytes_.empty()) return 0;
  const auto byte = static_cast<uint8_t>(bytes_.front());
  bytes_.remove_prefix(1);
  return byte % limit;
}

uint64_t Input::Number(uint32_t usual_limit) {
  const uint32_t byte = Below(256);
  if (byte < 250) return byte % usual_limit;
  return OneOf<uint64_t>({65536, INT32_MAX, UINT32_MAX, uint64_t{1} << 32, INT64_MAX, UINT64_MAX});
}

std::string Input::Name(absl::string_view prefix) {
  const uint32_t byte = Below(256);
  if (byte < 252) return absl::StrCat(prefix, byte % 8 / 3);
  return OneOf<std::string>({"", "\n", "towline.x", std::string(kMaxNameBytes + 1, 'x')});
}

absl::Duration Input::Duration() {
  return absl::Milliseconds(OneOf({1, 0, 50, 150, 1100, 11'000, 400'000, 700'000'000}));
}

void Input::FillDuration(google::protobuf::Duration& duration) {
  if (!OneIn(32)) return ToProto(Duration(), &duration);
  duration.set_seconds(OneOf<int64_t>({0, -1, 315'576'000'000, INT64_MAX, INT64_MIN}));
  duration.set_nanos(OneOf({0, 1, -1, INT32_MAX}));
}

v1::BlobRef Input::Blob() {
  const uint32_t number = Below(64);
  if (number == 63) return simulation::StandInNamed("large", kMaxPacketBytes - 8);
  if (number % 5 >= 3) return simulation::StandInNamed(absl::StrCat("small", number % 5), 100);
  return simulation::BlobNamed(absl::StrCat("blob", number % 5));
}

v1::TaskRef Input::TaskRef() {
  v1::TaskRef task;
  if (OneIn(2)) {
    task.set_group_id(Recent(group_ids_));
    task.set_index(Number(3));
  } else {
    const v1::Claim claim = Recent(claims_);
    task.set_group_id(claim.group_id());
    task.set_index(claim.index());
  }
  return task;
}

// Mostly the same as last time, so that pins and hellos meet.
v1::TaskRef Input::Host() {
  if (host_.group_id() == 0 || OneIn(4)) host_ = TaskRef();
  return host_;
}

v1::GroupRef Input::GroupRef() {
  v1::GroupRef group;
  const uint32_t kind = Below(32);
  if (kind < 14) {
    group.set_name(Name("group"));
  } else if (kind < 20) {
    group.set_id(Recent(group_ids_));
  } else if (kind < 25) {
    group.set_token(Name("token"));
  } else if (kind < 30) {
    *group.mutable_parent() = TaskRef();
  } else if (kind < 31) {
    group.set_id(Number(200));
  }
  return group;
}

v1::Packet Input::Packet() {
  v1::Packet packet;
  const uint32_t kind = Below(256);
  if (kind == 255) {
    packet.mutable_data()->resize(OneOf<size_t>(
        {kKiB, kKiB, kMaxSharedBytes - 8, kBatchBytes, kMaxPacketBytes - 8, kMaxPacketBytes}));
  } else if (kind >= 232) {
    *packet.mutable_blob() = Blob();
  } else if (kind >= 224) {
    packet.set_type(Name("type"));
    (*packet.mutable_metadata())["key"] = Name("value");
  } else {
    if (kind >= 160) packet.set_type(kind >= 208 ? "other" : "usual");
    packet.mutable_data()->assign(kind % 3 * 60, 'x');
  }
  return packet;
}

v1::TaskOptions Input::TaskOptions() {
  v1::TaskOptions options;
  options.set_at_most_once(OneIn(5));
  if (!options.at_most_once()) options.set_retries(Number(3));
  if (OneIn(3)) FillDuration(*options.mutable_retry_backoff());
  if (OneIn(3)) options.set_loss_retries(Number(2));
  if (OneIn(3)) FillDuration(*options.mutable_timeout());
  options.set_priority(static_cast<int32_t>(Number(2)));
  if (OneIn(6)) (*options.mutable_required_labels())["zone"] = Name("zone");
  if (OneIn(4)) (*options.mutable_resources())["gpu"] = Number(3);
  if (OneIn(4)) (*options.mutable_secrets())[Name("secret")] = Name("value");
  if (OneIn(4)) options.set_title(Name("title"));
  if (OneIn(8)) {
    options.set_without_slot(true);
  } else if (OneIn(6)) {
    options.mutable_cap()->set_key(Name("cap"));
    options.mutable_cap()->set_running(OneOf<uint32_t>({1, 1, 1, 2, 2, 3, 0, UINT32_MAX}));
  }
  if (OneIn(10)) {
    options.mutable_yield_to()->set_queue(Name("queue"));
    options.mutable_yield_to()->set_deterministic(OneIn(2));
  }
  return options;
}

void Input::FillSubmit(v1::SubmitRequest& submit) {
  *submit.mutable_group() = GroupRef();
  if (OneIn(5)) submit.mutable_group_options()->set_durable(false);
  if (OneIn(5)) FillDuration(*submit.mutable_group_options()->mutable_keep());
  submit.set_handler(Name("handler"));
  for (int i = OneOf({1, 2, 3, 6, 0}); i > 0; --i) *submit.add_inputs() = Packet();
  if (OneIn(2)) testing::Pack(submit);
  if (OneIn(5)) *submit.mutable_shared() = Packet();
  if (OneIn(2)) *submit.mutable_options() = TaskOptions();
  for (int i = OneOf({0, 0, 0, 1, 2}); i > 0; --i) *submit.add_dependencies() = TaskRef();
  if (OneIn(5)) {
    submit.set_first_index(Number(4));
  } else if (OneIn(4)) {
    const int inputs = submit.inputs_size() + submit.packed_inputs().sizes_size();
    for (int i = 0; i < inputs; ++i) submit.add_keys(absl::StrCat(Below(8)));
    if (OneIn(2)) submit.set_retry_before(OneOf<uint64_t>({UINT64_MAX, 1, 3}));
  }
  if (OneIn(5)) submit.set_request_id(Name("request"));
  if (OneIn(5)) FillEdges(submit);
  if (OneIn(12)) *submit.add_blobs() = Blob();
  submit.set_hold(OneIn(2));
  submit.set_seal(OneIn(16));
  submit.set_match_keys_only(OneIn(2) || submit.retry_before() != 0);
  submit.set_match_secrets(OneIn(8));
  for (int i = OneIn(5) ? OneOf({1, submit.inputs_size()}) : 0; i > 0; --i) {
    v1::WorkerRef& worker = *submit.add_workers();
    worker.set_name(Name("worker"));
    worker.set_incarnation(Number(2));
    if (worker.incarnation() != 0 && OneIn(2)) *worker.mutable_host() = Host();
  }
}

void Input::FillEdges(v1::SubmitRequest& submit) {
  v1::Edges& edges = *submit.mutable_edges();
  for (int input = 0; input < submit.inputs_size() + submit.packed_inputs().sizes_size(); ++input) {
    const uint32_t count = input == 0 && !OneIn(4) ? 0 : Below(3);
    edges.add_counts(count);
    for (uint32_t i = 0; i < count; ++i) {
      const uint64_t other = Number(std::max(input, 1));
      if (submit.keys().empty()) {
        edges.add_indices(other);
      } else {
        edges.add_keys(submit.keys(static_cast<int>(other % submit.keys_size())));
      }
    }
  }
}

// Its corrections.
void Input::FillRetry(v1::RetryRequest& retry) {
  if (OneIn(3)) *retry.mutable_shared() = Packet();
  if (OneIn(3)) *retry.mutable_options() = TaskOptions();
  for (int i = OneIn(3) ? retry.indices_size() : 0; i > 0; --i) *retry.add_inputs() = Packet();
  if (OneIn(6)) retry.set_note(Name("note"));
  retry.set_even_if_succeeded(OneIn(3));
}

void Input::FillWait(v1::WaitAllRequest& wait) {
  *wait.mutable_group() = GroupRef();
  wait.set_order(static_cast<v1::Order>(Number(3)));
  wait.set_follow(OneIn(4));
  if (OneIn(6)) wait.set_first_index(Number(4));
  for (int i = OneOf({0, 0, 0, 0, 1, 3}); i > 0; --i) wait.add_indices(Number(4));
  wait.set_only_failed(OneIn(6));
  wait.set_only_finished(OneIn(6));
  wait.set_with_execution(OneIn(3));
  wait.set_accept_packed(OneIn(2));
  wait.set_accept_typed_packs(OneIn(2));
  if (!OneIn(4)) return;
  v1::Cursor& cursor = *wait.mutable_cursor() = Recent(waits_).wait_all().cursor();
  if (OneIn(2)) wait.mutable_group()->set_id(cursor.group_id());
  if (OneIn(4)) cursor.set_position(Number(8));
  if (OneIn(4)) cursor.set_end_index(Number(8));
}

void Input::FillPublish(v1::PublishRequest& publish) {
  publish.set_topic(OneIn(8) ? absl::StrCat("team.", Recent(team_ids_)) : Name("topic"));
  if (OneIn(8)) publish.set_topic(absl::StrCat("towline.group.", Recent(group_ids_), ".log"));
  for (int i = OneOf({1, 2, 6, 0}); i > 0; --i) *publish.add_events() = Packet();
  if (OneIn(2)) {
    publish.set_publisher(Name("publisher"));
    publish.set_first_sequence(Number(16));
  }
  if (!OneIn(3)) return;
  v1::TopicOptions& options = *publish.mutable_options();
  options.set_durable(!OneIn(3));
  if (OneIn(4)) return options.set_keep_latest(true);
  if (OneIn(3)) FillDuration(*options.mutable_max_age());
  options.set_max_bytes(Number(3) * 400);
  options.set_max_events(Number(5));
}

void Input::FillSubscribe(v1::SubscribeRequest& subscribe) {
  for (int i = OneOf({1, 1, 2, 0}); i > 0; --i) {
    subscribe.add_topics(OneIn(2) ? Name("topic") : OneOf({"*", "t*c?", "towline.*", "**?"}));
  }
  subscribe.set_start(static_cast<v1::Start>(Number(3)));
  if (OneIn(4)) subscribe.set_exclude_publisher(Name("publisher"));
  subscribe.set_allow_gaps(OneIn(4));
  if (!OneIn(3)) return;
  v1::EventCursor& cursor = *subscribe.mutable_cursor() = Recent(cursors_);
  if (OneIn(3)) cursor.set_position(cursor.position() - Number(16));
  if (OneIn(8)) cursor.set_origin(Number(8));
}

void Input::FillJoin(v1::JoinTeamRequest& join) {
  join.set_team(Name("team"));
  join.set_size(OneIn(4) ? Number(4) : 2);
  if (OneIn(2)) join.set_node_id(Number(2));
  join.set_incarnation(Name("node"));
  if (OneIn(4)) join.set_role(Name("role"));
  if (OneIn(4)) join.add_labels(Name("label"));
  if (OneIn(4)) join.set_team_id(Recent(team_ids_));
  if (OneIn(3)) FillDuration(*join.mutable_grace());
  if (OneIn(3)) FillDuration(*join.mutable_recovery());
  join.set_restarted(OneIn(4));
}

// A call on a topic or a team.
void Input::FillEventCall(v1::Call& call) {
  const uint32_t kind = Below(16);
  if (kind < 5) return FillPublish(*call.mutable_publish());
  if (kind < 7) return FillSubscribe(*call.mutable_subscribe());
  if (kind < 10) return FillJoin(*call.mutable_join_team());
  if (kind == 10) return call.mutable_delete_topic()->set_topic(Name("topic"));
  if (kind == 11) return call.mutable_list_topics()->set_page_size(Number(3));
  if (kind == 12) return call.mutable_finish_team()->set_team_id(Recent(team_ids_));
  const auto address = [&](auto& request) {
    request.set_team_id(Recent(team_ids_));
    request.set_incarnation(Name("node"));
  };
  if (kind == 13) {
    address(*call.mutable_leave_team());
    if (OneIn(3)) call.mutable_leave_team()->set_failure(Name("failure"));
    return;
  }
  address(*call.mutable_barrier());
  call.mutable_barrier()->set_number(Number(4));
  if (OneIn(3)) FillDuration(*call.mutable_barrier()->mutable_timeout());
}

v1::Consumer Input::Consumer() {
  v1::Consumer consumer;
  if (!OneIn(4)) consumer.set_name(Name("consumer"));
  consumer.set_incarnation(OneIn(6) ? 2 : 1);
  if (OneIn(2)) FillDuration(*consumer.mutable_lease());
  return consumer;
}

v1::ItemRange Input::ItemRange() {
  v1::ItemRange range;
  range.set_first(Recent(item_numbers_) + Number(2));
  range.set_count(1 + Number(3));
  return range;
}

void Input::FillPut(v1::PutRequest& put) {
  put.set_queue(Name("queue"));
  for (int i = OneOf({1, 2, 3, 0}); i > 0; --i) *put.add_items() = Packet();
  if (OneIn(2)) {
    put.set_first_sequence(Number(8));
    OneIn(4) ? put.mutable_task()->CopyFrom(TaskRef()) : put.set_producer(Name("producer"));
  }
  if (OneIn(4)) FillDuration(*put.mutable_wait());
}

void Input::FillAck(v1::AckRequest& ack) {
  ack.set_queue(Name("queue"));
  *ack.mutable_consumer() = Consumer();
  for (int i = OneOf({1, 0, 2}); i > 0; --i) *ack.add_items() = ItemRange();
  if (OneIn(3)) *ack.add_returned() = ItemRange();
}

void Input::FillOpenQueue(v1::OpenQueueRequest& open) {
  open.set_queue(Name("queue"));
  open.set_reopen(OneIn(4));
  v1::QueueOptions& options = *open.mutable_options();
  options.set_durable(!OneIn(4));
  options.set_max_items(Number(5));
  options.set_max_bytes(Number(3) * 100);
  options.set_drop_oldest(OneIn(5));
  options.set_max_losses(Number(3));
  if (OneIn(3)) options.set_dead_letter_queue(Name("queue"));
  options.set_writers(Number(3));
  if (OneIn(5)) FillDuration(*options.mutable_keep());
}

void Input::FillQueueCall(v1::Call& call) {
  const uint32_t kind = Below(32);
  if (kind < 6) return FillOpenQueue(*call.mutable_open_queue());
  if (kind < 13) return FillPut(*call.mutable_put());
  if (kind < 16) return FillAck(*call.mutable_ack());
  const auto consume = [&](auto& request) {
    request.set_queue(Name("queue"));
    *request.mutable_consumer() = Consumer();
  };
  if (kind < 22) {
    consume(*call.mutable_get());
    call.mutable_get()->set_max_items(Number(4));
    if (OneIn(3)) FillDuration(*call.mutable_get()->mutable_wait());
  } else if (kind < 25) {
    for (uint32_t i = Below(3); i > 0; --i) FillAck(*call.mutable_exchange()->add_acks());
    for (uint32_t i = Below(3); i > 0; --i) FillPut(*call.mutable_exchange()->add_puts());
  } else if (kind < 28) {
    consume(*call.mutable_hold());
    if (OneIn(2)) *call.mutable_hold()->add_items() = ItemRange();
  } else if (kind == 28) {
    v1::CloseQueueRequest& close = *call.mutable_close_queue();
    close.set_queue(Name("queue"));
    if (OneIn(2)) close.set_writer(Name("writer"));
    if (OneIn(2)) close.mutable_failure()->set_message(Name("failure"));
    close.set_discard(OneIn(3));
  } else if (kind == 29) {
    call.mutable_delete_queue()->set_queue(Name("queue"));
  } else if (kind == 30) {
    call.mutable_get_queue()->set_queue(Name("queue"));
  } else {
    call.mutable_list_queues()->set_page_size(Number(3));
  }
}

v1::Call Input::Call() {
  v1::Call call;
  call.set_id(OneIn(32) ? Recent(waits_).id() : ++last_call_id_);
  const auto address = [&](auto& request) {
    *request.mutable_group() = GroupRef();
    if (OneIn(3)) request.set_request_id(Name("request"));
  };
  const auto select = [&](auto& request) {
    address(request);
    for (uint32_t i = Below(3); i > 0; --i) request.add_indices(Number(4));
  };
  const auto page = [&](auto& request) {
    request.set_page_size(Number(3));
    if (OneIn(3)) request.set_page_token(Name(""));
  };
  const uint32_t kind = Below(60);
  if (kind >= 58) {
    for (uint32_t i = Below(3); i > 0; --i) *call.mutable_lease_blobs()->add_begin() = Blob();
    for (uint32_t i = Below(3); i > 0; --i) *call.mutable_lease_blobs()->add_end() = Blob();
  } else if (kind >= 56) {
    *call.mutable_forget()->mutable_group() = GroupRef();
    call.mutable_forget()->add_ranges(Number(2));
    call.mutable_forget()->add_ranges(Number(8));
  } else if (kind >= 37) {
    FillQueueCall(call);
  } else if (kind == 36) {
    *call.mutable_get_tasks()->mutable_group() = GroupRef();
    for (uint32_t i = Below(3); i > 0; --i) call.mutable_get_tasks()->add_indices(Number(4));
    call.mutable_get_tasks()->set_with_input(OneIn(2));
  } else if (kind >= 24) {
    FillEventCall(call);
  } else if (kind < 9) {
    FillSubmit(*call.mutable_submit());
  } else if (kind < 13) {
    FillWait(*call.mutable_wait_all());
  } else if (kind < 15) {
    const v1::Reply wait = Recent(waits_);
    call.set_id(wait.id());
    call.mutable_acknowledge()->set_position(OneIn(4) ? Number(8)
                                                      : wait.wait_all().cursor().position());
  } else if (kind == 15) {
    call.set_id(Recent(waits_).id());
    call.mutable_hang_up();
  } else if (kind == 16) {
    select(*call.mutable_cancel());
    call.mutable_cancel()->set_only_unstarted(OneIn(4));
  } else if (kind < 19) {
    select(*call.mutable_retry());
    FillRetry(*call.mutable_retry());
  } else if (kind == 19) {
    address(*call.mutable_release());
  } else if (kind == 20) {
    *call.mutable_get_group()->mutable_group() = GroupRef();
  } else if (kind == 21) {
    page(*call.mutable_list_groups());
  } else if (kind == 22) {
    page(*call.mutable_list_workers());
  } else {
    call.mutable_drain_worker()->set_name(Name("worker"));
  }
  Mutate(call);
  return call;
}

void Input::FillHello(v1::Hello& hello) {
  hello.set_name(Name("worker"));
  hello.add_handlers("handler0");
  for (uint32_t i = Below(4); i > 0; --i) hello.add_handlers(Name("handler"));
  hello.set_slots(Number(4));
  if (OneIn(2)) (*hello.mutable_labels())["zone"] = Name("zone");
  if (OneIn(2)) (*hello.mutable_resources())["gpu"] = Number(4);
  v1::Capabilities& capabilities = *hello.mutable_capabilities();
  capabilities.set_prefetch(OneIn(2));
  capabilities.set_blobs(!OneIn(4));
  capabilities.set_shared_cache(OneIn(2));
  capabilities.set_packed_tasks(OneIn(2));
  capabilities.set_typed_packs(OneIn(2));
  if (OneIn(2)) FillDuration(*capabilities.mutable_adoption_grace());
  capabilities.set_without_slot(!OneIn(4));
  capabilities.set_max_parked_alike(capabilities.without_slot() ? 0 : 1);
  if (capabilities.has_adoption_grace() && OneIn(8)) *hello.mutable_host() = Host();
  hello.set_incarnation(OneOf({1, 1, 1, 1, 1, 2, 2, 0}));
  for (uint32_t i = Below(4); i > 0 && !claims_.empty(); --i) {
    v1::Claim& claim = *hello.add_claims() = Recent(claims_);
    if (OneIn(16)) claim.set_attempt_id(Recent(claims_).attempt_id() + Number(3));
    if (OneIn(16)) claim.set_index(Number(4));
    if (OneIn(16)) claim.set_generation(Number(2));
    if (OneIn(16)) claim.set_earlier_attempts(Number(3));
  }
}

v1::WorkRequest Input::WorkRequest(bool first) {
  v1::WorkRequest request;
  if (first != OneIn(64)) FillHello(*request.mutable_hello());
  if (OneIn(5)) request.add_parked(Recent(claims_).attempt_id());
  if (OneIn(6)) request.add_resumed(Recent(claims_).attempt_id());
  for (int i = OneOf({1, 0, 2, 4}); i > 0; --i) {
    v1::Outcome& outcome = *request.add_outcomes();
    outcome.set_attempt_id(Recent(claims_).attempt_id());
    *outcome.mutable_output() = Packet();
    if (OneIn(3)) outcome.mutable_failure()->set_reason(static_cast<v1::FailureReason>(Number(9)));
    if (OneIn(2)) FillDuration(*outcome.mutable_run_time());
  }
  if (OneIn(2)) testing::Pack(request);
  if (OneIn(6)) request.add_returned(Recent(claims_).attempt_id());
  request.set_draining(OneIn(32));
  request.set_goodbye(OneIn(32));
  Mutate(request);
  return request;
}

void Input::Mutate(google::protobuf::Message& message) {
  if (!OneIn(16)) return;
  std::string bytes = message.SerializeAsString();
  for (uint32_t i = Below(3); i > 0 && !bytes.empty(); --i) {
    const size_t place = Below(256) % bytes.size();
    bytes[place] = static_cast<char>(Below(256));
  }
  for (int i = OneOf({0, 0, 2, 6, 24}); i > 0; --i) bytes += static_cast<char>(Below(256));

  // What does not parse never reaches the core.
  const std::unique_ptr<google::protobuf::Message> mutant(message.New());
  if (mutant->ParseFromString(bytes)) message.CopyFrom(*mutant);
}

void Input::Learn(const v1::WorkResponse& response) {
  for (v1::Batch batch : response.batches()) {
    testing::Unpack(batch);
    for (const v1::Assignment& task : batch.tasks()) {
      Remember(claims_, simulation::ClaimOf(batch, task));
    }
  }
}

void Input::Learn(const v1::SessionResponse& response) {
  for (const v1::Reply& reply : response.replies()) {
    if (reply.has_submit()) Remember(group_ids_, reply.submit().group_id());
    if (reply.has_join_team()) Remember(team_ids_, reply.join_team().team().id());
    if (reply.has_subscribe()) Remember(cursors_, reply.subscribe().cursor());
    for (const v1::ItemBatch& batch : reply.get().batches()) {
      Remember(item_numbers_, batch.first_number());
    }
    if (reply.last() && !reply.has_wait_all()) continue;
    v1::Reply wait;
    wait.set_id(reply.id());
    *wait.mutable_wait_all()->mutable_cursor() = reply.wait_all().cursor();
    if (reply.has_subscribe()) {
      wait.mutable_wait_all()->mutable_cursor()->set_position(
          reply.subscribe().cursor().position());
    }
    Remember(waits_, std::move(wait));
  }
}

}  // namespace towline::fuzz
