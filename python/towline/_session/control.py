"""The client's calls that look at and change what the coordinator has, without adding tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, Unpack

from towline._base import limits
from towline._base.outcome import GAVE_UP, Reach, explain, explain_unsent, how_to_repeat
from towline._base.values import listed, random_id, size_of
from towline._base.waiting import deadline_after
from towline._session.backend import Backend
from towline._session.publisher import check_topic
from towline.codec import to_packet
from towline.errors import InternalError, InvalidArgumentError
from towline.options import (
    Group,
    Seconds,
    TaskOptions,
    check_names,
    to_duration,
    to_group_ref,
    to_task_options,
)
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import event_pb2, group_pb2, queue_pb2, task_pb2

T = TypeVar("T")

_PAGE_SIZE = 1000


def _spans(sizes: Sequence[int]) -> Iterator[slice]:
    """Cuts items of these sizes into requests. With no items there is one, which is empty."""
    start = load = 0
    for end, size in enumerate(sizes):
        if load >= limits.BATCH_BYTES or end - start >= limits.MAX_TASKS_PER_CALL:
            yield slice(start, end)
            start, load = end, 0
        load += size
    yield slice(start, len(sizes))


class Control:
    """A part of AsyncClient. Each `timeout` is in seconds, and bounds the whole call."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    async def get_group(self, group: Group, *, timeout: float | None = None) -> group_pb2.GroupInfo:
        """A group's counts, and why its waiting tasks wait."""
        call = pb.Call(get_group=pb.GetGroupRequest(group=to_group_ref(group)))
        return (await self.backend.invoke(call, deadline_after(timeout))).get_group.group

    async def get_tasks(
        self,
        group: Group,
        indices: Iterable[int] | None = None,
        *,
        keys: Iterable[bytes | str] | None = None,
        with_input: bool = False,
        timeout: float | None = None,
    ) -> list[task_pb2.TaskInfo]:
        """How some tasks are doing, or with none named the first 1,000 that are running."""
        if indices is not None and keys is not None:
            raise InvalidArgumentError("ask by indices or by keys, not by both")
        deadline = deadline_after(timeout)
        wanted: list[Any] = [key.encode() if isinstance(key, str) else key for key in listed(keys)]
        wanted += listed(indices)
        named = indices is not None or keys is not None
        tasks: list[task_pb2.TaskInfo] = []
        while len(tasks) < len(wanted) or not named:
            request = pb.GetTasksRequest(group=to_group_ref(group), with_input=with_input)
            field = request.indices if keys is None else request.keys
            field.extend(wanted[len(tasks) : len(tasks) + _PAGE_SIZE])
            page = (await self.backend.invoke(pb.Call(get_tasks=request), deadline)).get_tasks.tasks
            tasks += page
            if not named:
                break
            if not page:
                raise InternalError("the coordinator left out tasks")
        for task in tasks:
            if task.input.HasField("blob"):
                task.input.CopyFrom(await self.backend.blobs.inflate(task.input, deadline))
        return tasks

    async def cancel(
        self,
        group: Group,
        indices: Iterable[int] | None = None,
        *,
        only_unstarted: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Cancels some or all unfinished tasks, and returns how many."""
        deadline = deadline_after(timeout)
        chosen = listed(indices)
        if indices is not None and not chosen:
            return 0
        requests = (
            pb.CancelRequest(
                group=to_group_ref(group),
                indices=chosen[span],
                request_id=random_id(),
                only_unstarted=only_unstarted,
            )
            for span in _spans([0] * len(chosen))
        )
        replies = await self._invoke_parts((pb.Call(cancel=part) for part in requests), deadline)
        return sum(reply.cancel.cancelled for reply in replies)

    async def retry(
        self,
        group: Group,
        indices: Iterable[int] | None = None,
        *,
        inputs: Iterable[object] | None = None,
        shared: object = None,
        note: bytes | None = None,
        timeout: float | None = None,
        **options: Unpack[TaskOptions],
    ) -> int:
        """Runs some or all failed and cancelled tasks again, and returns how many.

        `inputs` (one for each index), `shared` and any options replace what the tasks had.
        """
        check_names(options, TaskOptions.__annotations__)
        backend, deadline = self.backend, deadline_after(timeout)
        chosen = listed(indices)
        try:
            payloads = await backend.prepare_all(listed(inputs), deadline)
            if shared is not None:
                shared = await backend.prepare(shared, deadline, limits.MAX_SHARED_BYTES)
        except GAVE_UP as error:
            explain_unsent(error)
            raise
        if inputs is not None and len(payloads) != len(chosen):
            raise InvalidArgumentError(f"{len(payloads)} inputs are for {len(chosen)} indices")
        if indices is not None and not chosen:
            return 0
        requests = (
            pb.RetryRequest(
                group=to_group_ref(group),
                indices=chosen[span],
                request_id=random_id(),
                shared=None if shared is None else to_packet(shared),
                options=to_task_options(options) if options else None,
                inputs=map(to_packet, payloads[span]),
                note=note,
            )
            for span in _spans(list(map(size_of, payloads)) or [0] * len(chosen))
        )
        replies = await self._invoke_parts((pb.Call(retry=part) for part in requests), deadline)
        return sum(reply.retry.retried for reply in replies)

    async def list_groups(self, *, timeout: float | None = None) -> list[group_pb2.GroupInfo]:
        return await self._list("list_groups", lambda reply: reply.list_groups.groups, timeout)

    async def list_workers(self, *, timeout: float | None = None) -> list[pb.WorkerInfo]:
        return await self._list("list_workers", lambda reply: reply.list_workers.workers, timeout)

    async def list_topics(self, *, timeout: float | None = None) -> list[event_pb2.TopicInfo]:
        return await self._list("list_topics", lambda reply: reply.list_topics.topics, timeout)

    async def list_queues(self, *, timeout: float | None = None) -> list[queue_pb2.QueueInfo]:
        return await self._list("list_queues", lambda reply: reply.list_queues.queues, timeout)

    async def drain_worker(self, name: str, *, timeout: float | None = None) -> None:
        """Asks a worker to take nothing new, finish what it has started, and leave."""
        call = pb.Call(drain_worker=pb.DrainWorkerRequest(name=name))
        await self.backend.invoke(call, deadline_after(timeout))

    async def configure_topic(
        self,
        topic: str,
        *,
        durable: bool = True,
        max_age: Seconds | None = None,
        max_bytes: int = 0,
        max_events: int = 0,
        keep_latest: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Creates a topic, or replaces its limits. Defaults: 24 hours and 64 MiB."""
        options = event_pb2.TopicOptions(
            durable=durable,
            max_age=to_duration(max_age),
            max_bytes=max_bytes,
            max_events=max_events,
            keep_latest=keep_latest,
        )
        request = event_pb2.PublishRequest(topic=check_topic(topic), options=options)
        await self.backend.invoke(pb.Call(publish=request), deadline_after(timeout))

    async def delete_topic(self, topic: str, *, timeout: float | None = None) -> None:
        call = pb.Call(delete_topic=event_pb2.DeleteTopicRequest(topic=topic))
        await self.backend.invoke(call, deadline_after(timeout))

    async def _invoke_parts(self, parts: Iterable[pb.Call], deadline: float) -> list[pb.Reply]:
        replies: list[pb.Reply] = []
        for part in parts:
            try:
                replies.append(await self.backend.invoke(part, deadline))
            except BaseException as error:
                if replies:
                    explain(error, Reach.SENT, how_to_repeat(part))
                raise
        return replies

    async def _list(
        self, method: str, entries: Callable[[pb.Reply], Iterable[T]], timeout: float | None
    ) -> list[T]:
        deadline = deadline_after(timeout)
        found: list[T] = []
        token = ""
        while True:
            call = pb.Call()
            request = getattr(call, method)
            request.page_size, request.page_token = _PAGE_SIZE, token
            reply = await self.backend.invoke(call, deadline)
            found += entries(reply)
            if not (token := getattr(reply, method).next_page_token):
                return found
