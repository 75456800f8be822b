"""The keyword options of the client and its calls. proto/towline/v1 specifies each in full."""

from __future__ import annotations

import datetime
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypedDict

from google.protobuf.duration_pb2 import Duration

from towline._base import limits
from towline._base.values import check_text, listed
from towline._net.endpoint import EndpointOptions
from towline.errors import InvalidArgumentError
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import task_pb2
from towline.v1.event_pb2 import EventCursor
from towline.v1.group_pb2 import GroupRef

Seconds = float | datetime.timedelta

# A group's name or id.
Group = str | int

# Called with True before a wait for a result, an event or an item, and with False after it. No lock
# is held. What it returns, unless None, is awaited. A worker gives up a task's slot with it.
BlockHook = Callable[[bool], Awaitable[object] | None]

_LONGEST_SECONDS = 100 * 365 * 24 * 3600


class AnyFuture(Protocol):
    """A Future or an AsyncFuture."""

    async def as_dependency(self, deadline: float) -> task_pb2.TaskRef: ...


class TaskOptions(TypedDict, total=False):
    """How tasks are run."""

    retries: int  # After an error or a time-out. Default: 0.
    retry_backoff: Seconds | None  # Before the first retry; it then doubles. Default: 0.1.
    loss_retries: int | None  # After killing its worker. Default: 3.
    task_timeout: Seconds | None  # The longest that one attempt may run.
    at_most_once: bool
    priority: int
    required_labels: Mapping[str, str] | None
    resources: Mapping[str, int] | None


class SubmitOptions(TaskOptions, total=False):
    """Those, and what else a run of tasks has in common."""

    shared: object  # Given to every task beside its input, and sent once per batch.
    dependencies: Iterable[AnyFuture | task_pb2.TaskRef]
    workers: Sequence[str | task_pb2.WorkerRef]  # Pins the tasks. See towline.Instance.
    yield_to: str  # Makes the tasks generators, whose items go into this queue.
    deterministic: bool  # Every attempt of a generator yields the same, so it may run again.
    match_keys_only: bool  # A task that is found by its key is the same, whatever its content.

    # These count only if the call creates the group.
    durable: bool | None
    keep: Seconds | None
    note: bytes


class CallOptions(SubmitOptions, total=False):
    timeout: float | None  # Bounds the call's own waiting.


class RunOptions(CallOptions, total=False):
    """Those, for a call that adds many tasks."""

    # Either finds tasks that the group has already, instead of adding them again.
    keys: Sequence[bytes | str] | None
    first_index: int | None

    seal: bool  # Refuse further tasks in the group.


class ClientOptions(EndpointOptions, total=False):
    """Beside those that say how to reach the coordinator."""

    patience: float  # For how many seconds a call rides through an outage. Default: 60.
    connect_timeout: float  # For a coordinator that neither answers nor refuses. Default: 10.
    durable: bool  # Whether groups are durable where a call does not say. Default: True.
    on_block: BlockHook | None


class WaitOptions(TypedDict, total=False):
    """Which results of a group to read, and how."""

    ordered: bool  # By index, which is the default, or else as the tasks finished.
    follow: bool  # Also wait for tasks that are accepted later, until the group is sealed.
    first_index: int
    indices: Sequence[int]
    only_failed: bool
    only_finished: bool
    with_execution: bool
    leave_blobs: bool  # Leave large outputs as references in Result.packet, for `blobs`.


class SubscribeOptions(TypedDict, total=False):
    """Where a subscription begins, and what it leaves out."""

    from_start: bool  # With the earliest events that are kept, instead of the next to come.
    cursor: EventCursor | None  # Where another subscription to the same globs was.
    exclude_own: bool  # Leave out the events that were published through this client.
    allow_gaps: bool  # Go on where events were dropped before they were read.
    skip_to_latest: bool  # Pass over an event if a later one of its topic has already arrived.
    leave_blobs: bool  # Leave large events as references in Event.packet, for `blobs`.
    timeout: float | None


def to_duration(value: Seconds | None) -> Duration | None:
    """None, which leaves a field unset, also stands for infinity."""
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if seconds is None or seconds == math.inf:
        return None
    if not 0 <= seconds <= _LONGEST_SECONDS:
        raise InvalidArgumentError(f"a duration is 0 seconds to 100 years, not {value}")
    duration = Duration()
    duration.FromNanoseconds(round(seconds * 1e9))
    return duration


def to_group_ref(group: Group) -> GroupRef:
    if isinstance(group, int):
        return GroupRef(id=group)
    if not isinstance(group, str) or not group:
        raise InvalidArgumentError(f"a group is a name or an id, not {group!r}")
    return GroupRef(name=check_text("the group's name", group))


def check_names(options: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(options).difference(known):
        raise TypeError(f"unknown option `{min(unknown)}`; there are: {', '.join(known)}")


def to_task_options(options: TaskOptions) -> task_pb2.TaskOptions:
    if min(options.get("retries") or 0, options.get("loss_retries") or 0) < 0:
        raise InvalidArgumentError("`retries` and `loss_retries` cannot be negative")
    return task_pb2.TaskOptions(
        retries=options.get("retries"),
        retry_backoff=to_duration(options.get("retry_backoff")),
        loss_retries=options.get("loss_retries"),
        timeout=to_duration(options.get("task_timeout")),
        at_most_once=options.get("at_most_once", False),
        priority=options.get("priority"),
        required_labels=options.get("required_labels"),
        resources=options.get("resources"),
    )


def to_wait_request(group: Group, options: WaitOptions) -> pb.WaitAllRequest:
    check_names(options, WaitOptions.__annotations__)
    indices = listed(options.get("indices"))
    limits.check_limit("indices", len(indices), limits.MAX_TASKS_PER_CALL, "tasks")
    return pb.WaitAllRequest(
        group=to_group_ref(group),
        order=pb.ORDER_INDEX if options.get("ordered", True) else pb.ORDER_COMPLETION,
        follow=options.get("follow", False),
        first_index=options.get("first_index"),
        indices=indices,
        only_failed=options.get("only_failed", False),
        only_finished=options.get("only_finished", False),
        with_execution=options.get("with_execution", False),
    )
