"""What several calls of a process get: the objects of `Executor.put`, and a map's function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from towline.executor.pickling import values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from towline.executor.pickling.watch import Watch

# Among the numbers of stored objects, that of the function of the map that is running.
FUNCTION = -1


class _Entry:
    """`uses` has the numbers of the stored objects that it holds, its own included."""

    def __init__(self, value: object, uses: set[int], watch: Watch | None) -> None:
        self.value, self.uses, self.watch = value, uses, watch


class StoredObjects:
    """Unpickles each once, and again after a call has changed it.

    Attributes:
        needs_check: A call may have changed one since the last check.
        holds_any: Call `lend_held` for each call.
    """

    def __init__(self, read: Callable[[bytes, int], memoryview]) -> None:
        """`read` returns the content of the blob with a digest and a size."""
        self.read = read
        self.needs_check = self.holds_any = False
        self._entries: dict[int, _Entry] = {}
        self._users: list[set[int]] = []  # What is being unpickled, outermost first.
        self._lent: set[int] = set()  # Since the last check.
        self._held: set[int] = set()  # What the calls get without asking.

    def get(self, number: int, digest: bytes, size: int, keep: bool, check: bool) -> object:
        if not keep:
            return values.load(self.read(digest, size))
        if number not in self._entries:
            view = self.read(digest, size)
            memory = view if values.has_buffers(view) else None
            self._add(number, lambda: values.load(view), memory, check)
        return self._lend(number)

    def load_function(self, load: Callable[[], Any]) -> Any:
        """It takes the place of the last."""
        self._entries.pop(FUNCTION, None)
        self._add(FUNCTION, load, None, check=True)
        self.hold(self._held | self._entries[FUNCTION].uses)
        return self._entries[FUNCTION].value

    def hold(self, numbers: set[int]) -> None:
        """The calls from here on can reach these through their globals."""
        self._held, self.holds_any = numbers, bool(self._watches(numbers))

    def lend_held(self) -> None:
        self._lent |= self._held
        self.needs_check = True

    def drop_function(self) -> None:
        self._entries.pop(FUNCTION, None)

    @contextlib.contextmanager
    def noting_uses(self) -> Iterator[set[int]]:
        """Collects the numbers of the objects that are asked for."""
        self._users.append(uses := set[int]())
        try:
            yield uses
        finally:
            self._users.pop()

    def free(self, bits: int) -> set[int]:
        """Drops the objects whose numbers' bits are set. Returns those, and all that held them."""
        return self._drop({n for n in self._entries if n != FUNCTION and bits >> n & 1})

    def drop_changed(self) -> set[int]:
        """Drops what the last call has changed. Returns their numbers, with all that held them."""
        watches, self._lent, self.needs_check = self._watches(self._lent), set(), False
        changed = {number for number, watch in watches.items() if watch.has_changed()}
        return self._drop(changed) if changed else changed

    def _add(
        self, number: int, load: Callable[[], object], memory: memoryview | None, check: bool
    ) -> None:
        from towline._base.mapping import Pages
        from towline.executor.pickling.watch import Watch, is_constant

        pages = None if memory is None else Pages.of(memory)
        with self.noting_uses() as uses:
            value = load()
        others = [self._entries[used].value for used in uses]
        is_watched = check and not is_constant(value, others)
        watch = Watch(value, pages, others) if is_watched else None
        self._entries[number] = _Entry(value, uses | {number}, watch)

    def _lend(self, number: int) -> object:
        entry = self._entries[number]
        for uses in self._lent, *self._users:
            uses |= entry.uses
        self.needs_check = self.needs_check or bool(self._watches(entry.uses))
        return entry.value

    def _watches(self, numbers: set[int]) -> dict[int, Watch]:
        entries = self._entries
        return {n: watch for n in numbers if n in entries and (watch := entries[n].watch)}

    def _drop(self, numbers: set[int]) -> set[int]:
        dropped = {n for n, entry in self._entries.items() if not numbers.isdisjoint(entry.uses)}
        for number in dropped:
            del self._entries[number]
        return dropped
