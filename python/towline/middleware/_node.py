"""A chain that is one node of a team."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack, cast

from towline._base.waiting import block
from towline.client import Client
from towline.middleware._chain import Chain
from towline.middleware._link import CoordinatorLink
from towline.options import ClientOptions, check_names
from towline.team import AsyncTeam, Team, TeamOptions, join_request


class NodeOptions(TeamOptions, ClientOptions, total=False):
    """Those of a team, of a client, and of a Chain."""

    async_mode: bool
    pool_size: int
    on_listener_error: Callable[[Exception], object] | None


def _pick(options: NodeOptions, names: Iterable[str]) -> Any:
    return {name: cast(Any, options)[name] for name in names if name in options}


class Node:
    """One member of a team: a chain, the client that connects it, and its membership.

    What the client publishes is accepted before the chain's later barriers open. Close the node, or
    leave its `with` block: otherwise the others take it for dead, as they do after an exception.
    """

    def __init__(
        self, chain: Chain, client: Client, team: Team, ends: contextlib.ExitStack
    ) -> None:
        self.chain = chain
        self.client = client
        self.team = team
        self._ends = ends

    @classmethod
    def join(
        cls,
        team: str | None = None,
        size: int | None = None,
        *,
        address: str | None = None,
        timeout: float | None = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Returns once this process is a member. The others may not have joined yet.

        Without a name, the team and this node's place in it are those that `towline run` gives.
        Raises AlreadyExistsError if another node has the id, and FailedPreconditionError if the
        team has another size or nothing names one.
        """
        check_names(options, NodeOptions.__annotations__)
        request = join_request(team, size, _pick(options, TeamOptions.__annotations__))
        with contextlib.ExitStack() as ends:
            client = Client(address, **_pick(options, ClientOptions.__annotations__))
            ends.enter_context(client)
            member = Team(block(AsyncTeam(client.aio.backend, request).start(timeout)))
            ends.enter_context(member)
            link = CoordinatorLink(client, member, timeout)
            ends.callback(link.join_threads)
            chain_options = _pick(options, ["async_mode", "pool_size", "on_listener_error"])
            chain = ends.enter_context(Chain(labels=request.labels, _link=link, **chain_options))
            return cls(chain, client, member, ends.pop_all())

    def close(self) -> None:
        """Closes the chain, which leaves the team, and then the client."""
        self._ends.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._ends.__exit__(*exception)
