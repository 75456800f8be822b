"""The JoinTeam call, which comes back to the same run, and the barriers that depend on it."""

from __future__ import annotations

from collections.abc import Callable

from towline._base.waiting import NEVER, Signal
from towline._session.backend import Backend
from towline._session.session import Call, Unary
from towline.errors import AbortedError, TowlineError, fresh
from towline.v1 import coordinator_pb2 as pb
from towline.v1 import team_pb2


class Membership(Call):
    """`Backend.open` starts it. Thread-safe."""

    is_stream = True

    def __init__(self, backend: Backend, request: team_pb2.JoinTeamRequest) -> None:
        super().__init__(pb.Call(join_team=request))
        self._backend = backend
        self.latest = team_pb2.JoinTeamResponse()
        self._error: TowlineError | None = None  # Why it has ended.
        self.changed = Signal()

    def check(self) -> None:
        if self._error:
            raise fresh(self._error)

    def end(self, error: TowlineError) -> bool:
        """Makes `check` raise. Returns False if it did already."""
        with self._backend.lock:
            self.on_error(error)
            return self._error is error

    async def barrier(
        self, request: team_pb2.BarrierRequest, check: Callable[[], None] | None
    ) -> team_pb2.BarrierResponse:
        arrival = Unary(pb.Call(barrier=request))
        arrival.ended = self.changed

        def look() -> pb.Reply | None:
            if isinstance(arrival.answer, TowlineError):
                raise fresh(arrival.answer)
            if arrival.answer is None:
                if check:
                    check()
                self.check()
            return arrival.answer

        try:
            with self._backend.lock:
                look()
                # Silence is no sign of trouble here, so the membership runs out of patience.
                self._backend.open(arrival, patience=NEVER)
            answer = await self._backend.wait(look, self.changed, NEVER, "the barrier", parks=True)
        finally:
            self._backend.abandon(arrival)
        return answer.barrier

    def on_send(self) -> int:
        self.message.join_team.team_id = self.latest.team.id
        return super().on_send()

    def on_reply(self, reply: pb.Reply) -> bool:
        if reply.join_team.HasField("team"):
            # A copy, since a response that lay in its message would keep all of that in memory.
            self.latest = team_pb2.JoinTeamResponse.FromString(reply.join_team.SerializeToString())
        if reply.last:
            self.on_error(AbortedError("the coordinator ended the membership"))
        self.changed.notify()
        return False

    def on_error(self, error: TowlineError) -> None:
        self._error = self._error or error
        self.changed.notify()
