"""A process's membership of a team. team.proto specifies the calls and their errors.

towline.middleware builds on it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Self, TypedDict, Unpack

from towline._base.failures import valid_text
from towline._base.limits import MAX_NAME_BYTES
from towline._base.values import random_id
from towline._base.waiting import block, blocking, deadline_after
from towline._session.backend import Backend
from towline._session.membership import Membership
from towline.async_client import AsyncClient
from towline.client import Client
from towline.errors import (
    ClosedError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from towline.options import Seconds, check_names, to_duration
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import team_pb2

# How long leaving waits for a coordinator that does not answer. The node then counts as dead.
_LEAVE_SECONDS = 3.0


class TeamOptions(TypedDict, total=False):
    """A node's place in its team."""

    node_id: int | None  # Default: the lowest that is free.
    role: str
    labels: Iterable[str]
    grace: Seconds | None  # How long it stays live without a connection. Default: 3.
    recovery: Seconds | None  # If it dies, how long the others wait for one to take its place.
    restarted: bool  # It takes the place of one that died.


def _number_from_environment(variable: str) -> int | None:
    if not (text := os.environ.get(variable)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidArgumentError(f"${variable} must be a whole number, but is `{text}`")
    return int(text)


def join_request(
    name: str | None, size: int | None, options: TeamOptions
) -> team_pb2.JoinTeamRequest:
    """Without a name, what is not given is what a runner has put in the environment."""
    check_names(options, TeamOptions.__annotations__)
    if name is None:
        name = os.environ.get("TOWLINE_TEAM")
        size = size or _number_from_environment("TOWLINE_TEAM_SIZE")
        if not name or size is None:
            raise FailedPreconditionError(
                "there is no team to join: start this program with `towline run`, "
                "or set $TOWLINE_TEAM and $TOWLINE_TEAM_SIZE"
            )
        from_runner = TeamOptions(
            node_id=_number_from_environment("TOWLINE_NODE_ID"),
            role=os.environ.get("TOWLINE_ROLE", ""),
            restarted=bool(_number_from_environment("TOWLINE_RESTARTS")),
            recovery=_number_from_environment("TOWLINE_RECOVERY_SECONDS"),
        )
        options = from_runner | options
    labels = options.get("labels", ())
    return team_pb2.JoinTeamRequest(
        team=name,
        size=1 if size is None else size,
        node_id=options.get("node_id"),
        incarnation=random_id(),
        role=options.get("role"),
        labels=[labels] if isinstance(labels, str) else labels,
        grace=to_duration(options.get("grace")),
        recovery=to_duration(options.get("recovery") or None),
        restarted=options.get("restarted", False),
    )


class AsyncTeam:
    """One node of a team. Thread-safe, but one barrier at a time.

    Its calls share the client's connection, so they take effect after the client's earlier events,
    and ride through restarts of the coordinator. Leave before the client closes, or the node counts
    as dead.
    """

    def __init__(self, backend: Backend, request: team_pb2.JoinTeamRequest) -> None:
        self._backend = backend
        self._incarnation = request.incarnation
        self._membership = Membership(backend, request)
        self._passed = 0  # The number of the last barrier.
        self._finished = False
        self.changed = self._membership.changed

    @classmethod
    async def join(
        cls,
        client: AsyncClient,
        name: str | None = None,
        size: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[TeamOptions],
    ) -> Self:
        """Returns once this process is a node. The others may not have joined yet.

        Without a name, the team and this node's place in it are those that `towline run` gives.
        """
        return await cls(client.backend, join_request(name, size, options)).start(timeout)

    async def start(self, timeout: float | None) -> Self:
        try:
            self._backend.open(self._membership)
            self._passed = (await self.wait(lambda team: team.id, timeout)).barrier
        except BaseException:
            self._backend.abandon(self._membership)
            raise
        return self

    @property
    def node_id(self) -> int:
        return self._membership.latest.node_id

    @property
    def info(self) -> team_pb2.TeamInfo:
        """The latest state that has arrived: the id of this run, and each node's role and state."""
        return self._membership.latest.team

    @property
    def topic(self) -> str:
        """The topic for the events of this run of the team. Read it from its start."""
        return self.info.topic

    @property
    def finished(self) -> bool:
        """Whether the team is known to be finished."""
        return self._finished or self.info.finished

    async def wait(
        self, condition: Callable[[team_pb2.TeamInfo], object], timeout: float | None = None
    ) -> team_pb2.TeamInfo:
        """Waits until `condition`, which must not block, holds for the state, and returns that."""

        def look() -> list[team_pb2.TeamInfo]:
            self._membership.check()
            return [self.info] if condition(self.info) else []

        deadline = deadline_after(timeout)
        return (await self._backend.wait(look, self.changed, deadline, "the team", parks=True))[0]

    async def barrier(
        self, timeout: float | None = None, *, check: Callable[[], None] | None = None
    ) -> team_pb2.BarrierResponse:
        """Waits until every node that has not left is at this barrier too, or the team is finished.

        An error names the nodes that are missing or dead, and the next call is then for the same
        barrier. The coordinator keeps the time, anew after its restart. `check` is called whenever
        `changed` is notified, and can end the wait by raising.
        """
        request = team_pb2.BarrierRequest(
            team_id=self.info.id,
            incarnation=self._incarnation,
            number=self._passed + 1,
            timeout=to_duration(timeout),
        )
        response = await self._membership.barrier(request, check)
        self._passed += 1
        self._finished |= response.finished
        return response

    async def finish(self, timeout: float | None = None) -> None:
        """Finishes the whole team: tells every node, and opens every barrier."""
        request = team_pb2.FinishTeamRequest(team_id=self.info.id)
        await self._backend.invoke(pb.Call(finish_team=request), deadline_after(timeout))
        self._finished = True

    async def leave(self, failure: str = "", timeout: float | None = _LEAVE_SECONDS) -> None:
        """Ends the membership, but not the team. With a `failure` the node dies of that instead.

        Open waits and later ones raise ClosedError. A second call does nothing.
        """
        if not self._membership.end(ClosedError("the node has left its team")):
            return
        request = team_pb2.LeaveTeamRequest(
            team_id=self.info.id,
            incarnation=self._incarnation,
            failure=valid_text(failure[:MAX_NAME_BYTES]),
        )
        try:
            await self._backend.invoke(pb.Call(leave_team=request), deadline_after(timeout))
        finally:
            self._backend.abandon(self._membership)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        well = error is None or (isinstance(error, SystemExit) and not error.code)
        await self.leave("" if well else repr(error))


class Team:
    """AsyncTeam, blocking."""

    def __init__(self, aio: AsyncTeam) -> None:
        self.aio = aio

    @classmethod
    def join(
        cls,
        client: Client,
        name: str | None = None,
        size: int | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[TeamOptions],
    ) -> Self:
        return cls(block(AsyncTeam.join(client.aio, name, size, timeout=timeout, **options)))

    @property
    def node_id(self) -> int:
        return self.aio.node_id

    @property
    def info(self) -> team_pb2.TeamInfo:
        return self.aio.info

    @property
    def topic(self) -> str:
        return self.aio.topic

    @property
    def finished(self) -> bool:
        return self.aio.finished

    wait = blocking(AsyncTeam.wait)
    barrier = blocking(AsyncTeam.barrier)
    finish = blocking(AsyncTeam.finish)
    leave = blocking(AsyncTeam.leave)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block(self.aio.__aexit__(kind, error, traceback))
