"""`towline.Worker`: a worker in this process."""

from __future__ import annotations

import logging
import math
import os
import threading
from collections.abc import Mapping
from typing import Self, Unpack

from towline._base.waiting import block
from towline._net.channel import Channel
from towline._net.endpoint import EndpointOptions
from towline.async_client import AsyncClient
from towline.errors import TowlineError
from towline.options import check_names
from towline.worker.attempt import ECHO
from towline.worker.context import Services
from towline.worker.gpus import Share
from towline.worker.handlers import collect
from towline.worker.homes import LoopHome
from towline.worker.options import WorkerOptions, default_name
from towline.worker.runners import Runners
from towline.worker.stream import WorkStream

_log = logging.getLogger("towline")

_ASYNC_SLOTS = 64


class Worker:
    """Runs handlers on threads and an event loop of its own, and outlasts any outage.

    `python -m towline.worker` starts one in each of its processes. In a program of yours, call
    `run`, or use `with` to run it in the background.

    Args:
        *handlers: Functions, classes and objects. Default: all that `@handler` has marked.
        address, **endpoint: As for Client: `namespace`, `token_file`, `join`, `tls_ca` and so on.
        name: A second worker of this name ends the first. Default: one from the host and process.
        slots: How many handlers run at once. Default: 64 if all are asynchronous, else 1.
        labels, resources: What tasks can require.
        drain_grace: The seconds that a drain which the coordinator asks for gives running tasks.
        adoption_grace: The seconds for which its tasks stay its own when it is cut off.
        replaceable: Its process is supervised, so it may leave to be rid of a stuck handler.
        gpus: Those of its supervised process.
    """

    def __init__(
        self,
        *handlers: object,
        address: str | None = None,
        name: str | None = None,
        slots: int | None = None,
        labels: Mapping[str, str] | None = None,
        resources: Mapping[str, int] | None = None,
        drain_grace: float | None = None,
        adoption_grace: float = 10.0,
        replaceable: bool = False,
        gpus: Share | None = None,
        **endpoint: Unpack[EndpointOptions],
    ) -> None:
        check_names(endpoint, EndpointOptions.__annotations__)
        loop = LoopHome()
        found = collect(handlers, loop)
        concurrent = [h.is_async or bool(h.instance and not h.home) for h in found.values()]
        if slots is None:
            slots = _ASYNC_SLOTS if all(concurrent) else 1
            if any(concurrent) and slots == 1:
                _log.info(
                    "async handlers run one at a time beside plain ones, unless slots are given"
                )
        self.name = name or f"{default_name()}-{os.urandom(3).hex()}"
        options = WorkerOptions(
            self.name, slots, labels or {}, resources or {}, drain_grace, adoption_grace
        )
        self._client = AsyncClient(address, patience=math.inf, **endpoint)
        # Its own connection, so that closing the client does not end the stream.
        self._channel = Channel(self._client.backend.endpoint)
        self._stream = WorkStream(self._channel, options, {*found, ECHO})
        services = Services(self.name, self._client, gpus or Share())
        self._runners = Runners(self._stream, found, services, loop, slots, replaceable)
        self._thread = threading.Thread(
            target=self._run_in_background, name="towline-worker", daemon=True
        )
        self._refusal: TowlineError | None = None
        self._once = threading.Lock()

    @property
    def stuck(self) -> bool:
        """Whether it left because a handler ignored its time-out or its cancellation."""
        return self._runners.stuck

    def run(self) -> None:
        """Works until it is drained. Ctrl-C stops it, and leaves its tasks to other workers.

        Raises:
            AbortedError: Another worker has taken its name.
            InvalidArgumentError: The coordinator refused it.
        """
        if not self._once.acquire(blocking=False):
            raise RuntimeError("a worker runs only once")
        try:
            self._stream.run(self._runners)
        finally:
            self._runners.close()
            block(self._client.close(timeout=0))
            self._channel.close()

    def drain(self, grace: float = math.inf) -> None:
        """Takes nothing new, gives back what has not started, and ends `run` when the rest has.

        Tasks that outlast `grace` seconds are cancelled and run elsewhere, at no cost to their
        retries. It returns at once. Any thread may call it, and so may a signal handler.

        The signal that it is called for may have ended subprocesses too. So a task that raises from
        here on also runs elsewhere if there was a subprocess while it ran, unless it is pinned.
        """
        self._runners.shutdown.drain(grace)

    def drain_for_signal(self, grace: float) -> None:
        """As `drain`, for a `replaceable` worker whose own process was signalled.

        If its supervisor calls for a `drain` too, everything is being shut down.
        """
        self._runners.shutdown.drain_for_signal(grace)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Drains: without a limit, unless the block has raised."""
        self.drain(math.inf if kind is None else 0)
        self._thread.join()
        if self._refusal and kind is None:
            raise self._refusal

    def _run_in_background(self) -> None:
        try:
            self.run()
        except TowlineError as error:
            _log.error("worker %s: %s", self.name, error)
            self._refusal = error
