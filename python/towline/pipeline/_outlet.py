"""Puts a module's outputs and acknowledges its inputs, together where their queues allow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from towline._base.waiting import NEVER, Signal, block
from towline.codec import Payload
from towline.errors import AbortedError, FailedPreconditionError, NotFoundError, TowlineError
from towline.pipeline._intake import Acks
from towline.pipeline.options import Wiring
from towline.queues.store import Author, Store, Transaction, Writer


class OvertakenError(Exception):
    """The module's lease lapsed, and another consumer was first with one of its inputs."""


class Outlet:
    """For the thread that spins the module, but for `is_sent`.

    A queue that is closed or deleted is left out from then on, and `on_miss` hears how many outputs
    it has missed.
    """

    def __init__(
        self, wiring: Wiring, author: Author, on_miss: Callable[[TowlineError, int], None]
    ) -> None:
        self._sinks = wiring.sinks
        self._on_miss = on_miss
        self._dead: dict[Store, TowlineError] = {}
        # Those of one pass that still need room, and whether they have large packets.
        self._parts: list[tuple[Writer, Transaction, bool]] = []
        self._writers: dict[object, Writer] = {}  # By home. Those of the inputs come last.
        for store in [*wiring.inputs.values(), *wiring.sinks]:
            if store.home not in self._writers:
                outputs = [sink for sink in wiring.sinks if sink.home is store.home]
                self._writers = {store.home: store.new_writer(outputs, author), **self._writers}
        self.signals: list[Signal] = [s for w in self._writers.values() for s in w.signals]

    def is_alive(self, store: Store) -> bool:
        return store not in self._dead

    def begin(self, acks: Acks, puts: Sequence[tuple[Store, Payload]]) -> None:
        """Raises if the puts could never be taken. Needs the pass before to be taken."""
        puts = self._without_dead(puts) if self._dead else puts
        for home, writer in self._writers.items():
            part = Transaction(acks, puts)
            if len(self._writers) > 1:
                part = Transaction(
                    [ack for ack in acks if home and ack[0].store.home is home],
                    [put for put in puts if put[0].home is home],
                )
            if part.acks or part.puts:
                self._parts.append((writer, part, bool(home) and block(writer.check(part))))
        # An input in memory stays until every output is taken.
        if len(self._writers) > 1 and (last := [ack for ack in acks if not ack[0].store.home]):
            self._parts.append((self._writers[None], Transaction(last, ()), False))

    def advance(self) -> bool:
        """Returns whether all that was begun is taken, which needs room."""
        while self._parts:
            writer, part, is_large = self._parts[0]
            try:
                if not (block(writer.try_upload(part)) if is_large else writer.try_add(part)):
                    return False
                del self._parts[0]
            except (AbortedError, FailedPreconditionError, NotFoundError) as error:
                self._recover(error)
        return True

    def flush(self) -> bool:
        """Returns whether the queues have all that was begun."""
        while True:
            try:
                return self.advance() and all(w.is_flushed() for w in self._writers.values())
            except (AbortedError, FailedPreconditionError, NotFoundError) as error:
                self._recover(error)

    def is_sent(self) -> bool:
        """Whether nothing that was taken is still on its way."""
        try:
            return all(w.is_flushed() for w in self._writers.values())
        except TowlineError:
            return True

    def forget(self) -> None:
        """Drops the pass that needs room."""
        self._parts.clear()

    def revive(self) -> None:
        """The queues have been opened again."""
        self._dead.clear()
        for writer in self._writers.values():
            writer.drop_outputs(())

    def reset(self) -> None:
        """Drops all that is not flushed, and goes on."""
        self.close()
        for writer in self._writers.values():
            writer.drop_outputs(())

    def close(self) -> None:
        self.forget()
        for writer in self._writers.values():
            writer.close()

    def _without_dead(self, puts: Sequence[tuple[Store, Payload]]) -> list[tuple[Store, Payload]]:
        for store, _ in puts:
            if store in self._dead:
                self._on_miss(self._dead[store], 1)
        return [put for put in puts if put[0] not in self._dead]

    def _recover(self, error: TowlineError) -> None:
        """Finds which outputs the error is about. If none, it is the module's own."""
        if isinstance(error, AbortedError):
            raise OvertakenError from error
        dead = [store for store in self._sinks if self.is_alive(store) and _refuses(store)]
        if not dead:
            raise error
        self._dead.update(dict.fromkeys(dead, error))
        self._on_miss(error, 0)  # If no sink is left it raises, before any input is acknowledged.
        for writer in self._writers.values():
            self._on_miss(error, writer.drop_outputs(dead))
        self._parts = [
            (writer, Transaction(part.acks, self._without_dead(part.puts)), is_large)
            for writer, part, is_large in self._parts
        ]


def _refuses(store: Store) -> bool:
    try:
        return block(store.info(NEVER)).closed
    except NotFoundError:
        return True
