"""The client for asyncio. The blocking one runs these same coroutines on its caller's thread."""

from __future__ import annotations

import atexit
import contextlib
import time
from collections.abc import Iterable
from typing import Self, Unpack

from towline._base.interrupts import ends_by_ctrl_c
from towline._base.values import random_id, several
from towline._base.waiting import NEVER, block, deadline_after
from towline._net.channel import Channel
from towline._net.endpoint import Endpoint, EndpointOptions
from towline._net.route import Route
from towline._session.backend import Backend, Connection
from towline._session.control import Control
from towline._session.futures import AsyncFuture, given_up_on_error
from towline._session.lane import UNNAMED
from towline._session.map import MAX_PENDING, Inputs, start_map, zip_inputs
from towline._session.publisher import Publisher
from towline._session.queue_store import RemoteStore
from towline._session.reading import read_group
from towline._session.submitter import Submitter, take_naming
from towline.codec import V, reader
from towline.errors import DeadlineExceededError, NotFoundError, TowlineError, UnavailableError
from towline.events import AsyncSubscription
from towline.options import (
    BlockHook,
    ClientOptions,
    Group,
    RunOptions,
    SubmitOptions,
    SubscribeOptions,
    WaitOptions,
    check_names,
    to_group_ref,
    to_wait_request,
)
from towline.queues import AsyncQueue
from towline.queues.store import ANSWER_SECONDS, QueueOptions, to_queue_options
from towline.results import Result, Stream
from towline.v1 import coordinator_pb2 as pb
from towline.v1.task_pb2 import TaskRef

# How long `close` waits for its releases. An anonymous group that it misses expires.
_RELEASE_SECONDS = 5.0

# How long it waits in all after Ctrl-C or a cancellation.
_INTERRUPTED_SECONDS = 1.0


class AsyncClient(Control):
    """A connection to the coordinator at `address`, or else at $TOWLINE_ADDRESS or 127.0.0.1:7420.

    Calls take effect in the order in which they are made, ride through restarts of the coordinator,
    and move values of any size. `returns` is the type that outputs are read as: bytes by default.
    `timeout` bounds a call's own waiting, in seconds. Any thread and any event loop may use it.
    """

    def __init__(self, address: str | None = None, **options: Unpack[ClientOptions]) -> None:
        """Connects at the first call, or in `async with`."""
        check_names(options, ClientOptions.__annotations__)
        reach: EndpointOptions = options
        endpoint = Endpoint.resolve(address, **reach)
        connection = Connection(Channel(endpoint), options.get("patience", 60.0))
        durable, on_block = options.get("durable", True), options.get("on_block")
        self._set_up(Backend(connection, durable=durable, on_block=on_block), None)
        self._connect_timeout = options.get("connect_timeout", 10.0)
        atexit.register(self._close_at_exit)

    def _set_up(self, backend: Backend, parent: TaskRef | None) -> None:
        super().__init__(backend)
        self.blobs = backend.blobs
        self._submitter = Submitter(backend, parent)
        self._publisher = Publisher(backend)

    def for_task(self, task: TaskRef, on_block: BlockHook | None = None) -> Self:
        """A client for one attempt of a running task, on this one's connection.

        What it launches, maps, or submits to the group None are the task's children, which a later
        attempt finds again. Closing it leaves this one open.
        """
        client = object.__new__(type(self))
        client._set_up(self.backend.lend(on_block), task)
        client._connect_timeout = self._connect_timeout
        return client

    @property
    def groups(self) -> list[str]:
        """The named groups that this client has added to and not released, oldest first."""
        return list(self._submitter.groups)

    @property
    def publisher_id(self) -> str:
        """What subscribers see as the publisher of this client's events."""
        return self.backend.publisher_id

    async def connect(self) -> None:
        """Raises at once if nobody listens at any address, or the token is refused."""
        addresses = Route.load(self.backend.endpoint).addresses
        deadline = deadline_after(self._connect_timeout)
        # A call without patience fails with its connection, and the next tries the next address.
        for others in reversed(range(len(addresses))):
            try:
                await self.backend.probe(deadline, patience=0)
                return
            except DeadlineExceededError:
                raise UnavailableError(
                    f"no answer from a coordinator at {','.join(addresses)} "
                    f"within {self._connect_timeout:g} s"
                ) from None
            except UnavailableError:
                if not others:
                    raise

    async def launch(
        self,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> V:
        """Runs one task and returns its value, or raises TaskError. Giving up cancels the task."""
        deadline = deadline_after(timeout)
        future: AsyncFuture[V]
        [future] = await self._submitter.submit(
            None, handler, [value], UNNAMED, reader(returns or bytes), options, deadline
        )
        with given_up_on_error([future]):
            return await future.result(deadline - time.monotonic())

    async def map(
        self,
        handler: str,
        *inputs: Inputs,
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> list[Result[V]]:
        """Runs a task for each input, and returns their results in the order of the inputs.

        Several lists are zipped into arguments. If the call raises, its tasks are cancelled.
        """
        stream = self.imap(handler, *inputs, returns=returns, timeout=timeout, **options)
        return await stream.collect()

    def imap(
        self,
        handler: str,
        *inputs: Inputs,
        returns: type[V] | None = None,
        ordered: bool = True,
        max_pending: int = MAX_PENDING,
        with_execution: bool = False,
        leave_blobs: bool = False,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Stream[Result[V]]:
        """`map` as a stream, for any number of inputs. It takes them as it is read, while fewer
        than `max_pending`, and 128 MiB, have unread results. Closing it cancels its tasks."""
        return start_map(
            self.backend,
            self._submitter.children,
            handler,
            zip_inputs(inputs),
            options,
            read=reader(returns or bytes),
            ordered=ordered,
            max_pending=max_pending,
            with_execution=with_execution,
            leave_blobs=leave_blobs,
            deadline=deadline_after(timeout),
        )

    async def submit(
        self,
        group: Group | None,
        handler: str,
        value: object = None,
        *,
        returns: type[V] | None = None,
        key: bytes | str | None = None,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> AsyncFuture[V]:
        """Adds a task to a group, which is created if need be. None is a group that ends with this
        client. With `key`, a task that the group has already is found instead of added.

        It waits only to upload a large value, for dependencies to be accepted, and while 16 MiB are
        unaccepted. An error that no future has raised comes from `wait_all`, `drain` or `close`.
        """
        naming = UNNAMED if key is None else take_naming(1, {"keys": [key]})
        read, deadline = reader(returns or bytes), deadline_after(timeout)
        futures = await self._submitter.submit(
            group, handler, [value], naming, read, options, deadline
        )
        return futures[0]

    async def submit_many(
        self,
        group: Group | None,
        handler: str,
        inputs: Iterable[object],
        *,
        returns: type[V] | None = None,
        **options: Unpack[RunOptions],
    ) -> list[AsyncFuture[V]]:
        """`submit` for each input. `keys` or `first_index` find tasks that the group has already,
        and `seal` refuses further ones."""
        values = list(several(inputs))
        naming = take_naming(len(values), options)
        read, deadline = reader(returns or bytes), deadline_after(options.pop("timeout", None))
        return await self._submitter.submit(group, handler, values, naming, read, options, deadline)

    async def enqueue(
        self,
        group: Group,
        handler: str,
        inputs: Iterable[object] = (),
        **options: Unpack[RunOptions],
    ) -> list[TaskRef]:
        """Adds tasks and waits until they are accepted. It fetches no results. With no inputs it
        only creates or seals the group. After an error nothing more is sent, and the error says if
        some tasks may have been added."""
        values = list(several(inputs)) if "keys" in options else several(inputs)
        naming = take_naming(len(values) if isinstance(values, list) else 0, options)
        deadline = deadline_after(options.pop("timeout", None))
        return await self._submitter.enqueue(group, handler, values, naming, options, deadline)

    def results(
        self,
        group: Group,
        *,
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[WaitOptions],
    ) -> Stream[Result[V]]:
        """Streams the results of the tasks that any group has now."""
        request = to_wait_request(group, options)
        read, leave_blobs = reader(returns or bytes), options.get("leave_blobs", False)
        stream = read_group(self.backend, request, read, leave_blobs, deadline_after(timeout))
        if "indices" in options and len(options["indices"]) == 0:
            stream.close()
        return stream

    async def wait_all(
        self,
        group: Group,
        *,
        returns: type[V] | None = None,
        timeout: float | None = None,
        **options: Unpack[WaitOptions],
    ) -> list[Result[V]]:
        """Waits for the tasks of a group, and returns their results in the order of submission."""
        try:
            found = await self.results(group, returns=returns, timeout=timeout, **options).collect()
        except NotFoundError:
            self._submitter.raise_untold(group)  # A refused task is why there is no such group.
            raise
        self._submitter.raise_untold(group)
        return found

    async def wait_groups(
        self,
        groups: Iterable[str] | None = None,
        *,
        returns: type[V] | None = None,
        timeout: float | None = None,
    ) -> dict[str, list[Result[V]]]:
        """`wait_all` for each of some groups, or of `self.groups`."""
        deadline = deadline_after(timeout)
        return {
            group: await self.wait_all(group, returns=returns, timeout=deadline - time.monotonic())
            for group in (self.groups if groups is None else several(groups))
        }

    async def drain(self, *, timeout: float | None = None) -> None:
        """Waits until every future of this client is done, dropped ones included."""
        await self._submitter.drain(deadline_after(timeout))

    async def release(self, group: Group, *, timeout: float | None = None) -> None:
        """Cancels what is unfinished and forgets the group. Its name can be used again."""
        request = pb.ReleaseRequest(group=to_group_ref(group), request_id=random_id())
        self._submitter.forget(group)
        await self.backend.invoke(pb.Call(release=request), deadline_after(timeout))

    async def publish(
        self, topic: str, value: object = None, *, timeout: float | None = None
    ) -> None:
        """Adds an event to a topic, without waiting for the coordinator. A client's events are
        accepted in order, and each once. A refusal is raised by a later call, or by `flush`."""
        await self._publisher.publish(topic, value, deadline_after(timeout))

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the events published so far are accepted."""
        await self._publisher.flush(deadline_after(timeout))

    async def subscribe(
        self,
        *globs: str,
        returns: type[V] | None = None,
        **options: Unpack[SubscribeOptions],
    ) -> AsyncSubscription[V]:
        """Listens to the topics that match any glob, in which "*" stands for any run of characters
        and "?" for one. Returns once it is listening, so no later event is missed."""
        subscription = AsyncSubscription[V](self.backend, globs, reader(returns or bytes), options)
        return await subscription.start(deadline_after(options.get("timeout")))

    async def open_queue(self, name: str, **options: Unpack[QueueOptions]) -> AsyncQueue:
        """Creates a queue if there is none. If there is, the options are ignored."""
        store = RemoteStore(self.backend, name)
        await store.open(to_queue_options(options), NEVER)
        return AsyncQueue(store)

    def attach_queue(self, name: str) -> AsyncQueue:
        """A queue that should exist. If it does not, its calls raise NotFoundError."""
        return AsyncQueue(RemoteStore(self.backend, name))

    async def close(self, *, timeout: float | None = None) -> None:
        """Gets accepted whatever was submitted, published or put, cancels and releases this
        client's anonymous groups, and disconnects. Named groups go on. Open waits and later calls
        raise ClosedError. A second call does nothing, and exit closes a client that is open."""
        backend, deadline = self.backend, deadline_after(timeout)
        if not backend.begin_closing():
            return
        try:
            what = "the last tasks and events to be accepted"
            await backend.wait(
                lambda: not backend.unaccepted_bytes, backend.answered, deadline, what
            )
            # A full queue may never have room, so its producers get only a moment.
            soon = min(deadline, deadline_after(ANSWER_SECONDS))
            what = "a producer's last items to be put"
            await backend.wait(lambda: not backend.unflushed, backend.answered, soon, what)
            self._publisher.raise_untold()
            self._submitter.raise_untold()
        finally:
            backend.end()
            if not self._submitter.children:
                atexit.unregister(self._close_at_exit)
                await backend.disconnect(min(deadline, deadline_after(_RELEASE_SECONDS)))

    def interrupt(self) -> None:
        """From any thread, without waiting: makes every open and later call raise ClosedError."""
        self.backend.end()

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self.close(timeout=0)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
            return
        with contextlib.suppress(TowlineError):  # The first error is the one to see.
            patient = issubclass(kind, Exception | SystemExit)
            await self.close(timeout=None if patient else _INTERRUPTED_SECONDS)

    def _close_at_exit(self) -> None:
        block(self.__aexit__(KeyboardInterrupt if ends_by_ctrl_c() else None))
