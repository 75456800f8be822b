"""`Executor.map`, which makes a task for each item or chunk, but no Future."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from towline._base import limits
from towline._base.waiting import Signal, deadline_after
from towline._session.fixed_group import End, FixedGroup
from towline._session.recipe import Recipe
from towline._session.settler import Chore
from towline.executor.actors import handle
from towline.executor.failures import Failed, load_result
from towline.executor.groups import Groups
from towline.executor.options import CallOptions
from towline.executor.pickling.definitions import Snapshot
from towline.executor.pickling.packer import Packed, PackedCall, with_contents
from towline.executor.pickling.receiver import Keepsake
from towline.executor.recipes import Shape
from towline.executor.sender import Sender

if TYPE_CHECKING:
    from towline.executor.resume import Calls

# Their items are at hand, so they are read in blocks. Any other iterable may take its time, and
# each of its items is sent as it comes.
_COLLECTIONS = (list, tuple, range, set, frozenset, dict, str, bytes, collections.deque)
_BLOCK_ITEMS = 1024

# The places of some tasks, in the order of their items. An error in pickling ends them.
_Sent = tuple["_Results", range] | Exception


class _Results:
    """Those of a map's tasks in one group, by their places."""

    def __init__(self, groups: Groups, group: FixedGroup, keeps: object) -> None:
        """`keeps` has what the tasks need."""
        self.group, self._keeps = group, keeps
        self.arrived: dict[int, bytes | memoryview | Failed] = {}
        self.awaited: int | None = None
        self._groups = groups
        self._changed = Signal()

    def wait(self, place: int, deadline: float) -> bytes | memoryview | Failed:
        self.awaited = place
        task = self.group, place
        if not self._groups.wait(lambda: place in self.arrived, self._changed, deadline, task):
            raise TimeoutError
        self.awaited = None
        return self.arrived.pop(place)

    def _wants_output(self) -> bool:
        return True

    def _settle(self, place: int, end: End) -> Chore | None:
        if not isinstance(end, bytes) or self._groups.needs_chores:
            return functools.partial(self._load, place, end)
        self.arrived[place] = end
        if place == self.awaited:
            self._changed.notify()
        return None

    def _load(self, place: int, end: End) -> None:
        self.arrived[place] = self._groups.load(end)
        if place == self.awaited:
            self._changed.notify()


class _Items:
    """Sends a map's items. What they need lasts until this and all their tasks have ended."""

    def __init__(
        self, sender: Sender, options: CallOptions, function: object, shape: Shape
    ) -> None:
        self._sender = sender
        self._options = options
        self._function = function
        self._shape = shape
        self._group = sender.enter()
        self._packed: Packed | None = None  # The function.
        self._snapshot = Snapshot()
        self._keeps: set[Keepsake] = set()
        self._recipes: dict[FixedGroup, Recipe] = {}
        self._results: dict[FixedGroup, _Results] = {}
        self._identified: Calls | None = None

    def send(self, block: list[Any]) -> Iterator[_Sent]:
        sender = self._sender
        with sender.lock:
            if (
                sender.resumption and not self._packed
            ):  # Reading the items may have changed globals.
                self._identified = sender.resumption.identify_map(
                    self._options, self._function, self._shape.starred
                )
            if self._identified and sender.resumption:
                runs = [
                    (sender.resumption.group if keys else self._group, keys, items)
                    for keys, items in self._identified.split(block)
                ]
            else:
                runs = [(self._group, sender.new_keys(self._group, len(block)), block)]
        for group, keys, items in runs:
            for sent in self._send_run(group, keys, items, block):
                yield sent
                if isinstance(sent, Exception):
                    return

    def _send_run(
        self, group: FixedGroup, keys: list[bytes], items: list[Any], block: list[Any]
    ) -> Iterator[_Sent]:
        if not (results := self._results.get(group)):
            results = self._results[group] = _Results(self._sender.groups, group, self._keeps)
        rest, start = iter(items), 0
        while start < len(items):
            try:
                with self._sender.lock:
                    pickles = self._pack(group, rest, block)
            except Exception as cause:
                yield cause
                return
            for recipe, payloads in self._link(group, pickles):
                if isinstance(recipe, Exception):
                    yield recipe
                    return
                own = keys[start : start + len(payloads)]
                if own and {bytes} != set(map(type, payloads)):
                    own = list(map(self._sender.key_with_futures, own, payloads))
                places = group.add(recipe, payloads, results, own)
                if on_added := self._sender.groups.on_added:
                    on_added(group, places)
                yield results, places
                start += len(payloads)

    def _pack(self, group: FixedGroup, items: Iterator[Any], block: list[Any]) -> list[Any]:
        sender = self._sender
        sender.target = group
        pickles, common = sender.packer.pack_each(items, limits.BATCH_BYTES)
        function = self._identified.checked(self._function) if self._identified else self._function
        packed = self._packed = self._packed or sender.packer.pack_function(function)
        if not self._recipes or common.needs or self._snapshot.lookup:
            arguments: Iterable[Any] = block
            for _ in range(self._shape.starred + self._shape.chunked):
                arguments = itertools.chain.from_iterable(arguments)
            if sender.definitions.add(self._snapshot, packed.needs | common.needs, arguments):
                self._recipes.clear()
        if group not in self._recipes:
            definitions = sender.definitions.pack(self._snapshot)
            self._keep((*packed.refs, *definitions.refs))
            shape = self._shape._replace(
                lane=sender.lane_of(group),
                function=packed.data,
                has_futures=bool(packed.after),
                request=self._identified.title
                if self._identified and group is not self._group
                else b"",
            )
            self._recipes[group] = sender.recipes.make(
                self._options, definitions, shape, packed.refs
            )
        return pickles

    def _link(
        self, group: FixedGroup, pickles: list[Any]
    ) -> list[tuple[Recipe | Exception, list[Any]]]:
        """Turns them into inputs, in runs with one recipe. An error takes the place of the rest."""
        recipe, shared = self._recipes[group], self._packed.after if self._packed else ()
        if not shared and {bytes} == set(map(type, pickles)):
            return [(recipe, pickles)]
        linked: list[tuple[Recipe | Exception, Any]] = []
        try:
            for item in pickles:
                if isinstance(item, Exception):
                    raise item
                call = item if isinstance(item, PackedCall) else PackedCall(item, (), ())
                self._keep(call.refs)
                whole = call._replace(after=shared + call.after[::-1])
                linked.append(self._sender.link(whole, recipe, group))
        except Exception as error:
            linked.append((error, None))
        runs = itertools.groupby(linked, operator.itemgetter(0))
        return [(first, [payload for _, payload in run]) for first, run in runs]

    def _keep(self, refs: tuple[Keepsake, ...]) -> None:
        if not self._keeps.issuperset(refs):
            self._keeps.update(refs)
            if handle.among(with_contents(refs)):
                handle.acquaint(handle.among(with_contents(self._keeps)))


class Map:
    """Its iterator is for one thread."""

    def __init__(
        self,
        sender: Sender,
        options: CallOptions,
        function: Callable[..., object],
        iterables: tuple[Iterable[Any], ...],
        chunksize: int,
        cancel: Callable[[FixedGroup, list[int]], None],
    ) -> None:
        """`cancel` gets the tasks that are wanted no more. The garbage collector may call it."""
        self._cancel = cancel
        self._chunked = chunksize > 1
        starred = len(iterables) != 1
        items: Iterator[Any] = zip(*iterables, strict=False) if starred else iter(iterables[0])
        self._inputs = (
            iter(lambda: list(itertools.islice(items, chunksize)), []) if self._chunked else items
        )
        at_hand = all(isinstance(iterable, _COLLECTIONS) for iterable in iterables)
        self._block = max(_BLOCK_ITEMS // chunksize, 1) if at_hand else 1
        self._order: collections.deque[_Sent] = collections.deque()
        self._items = _Items(
            sender, options, function, Shape(starred=starred, chunked=self._chunked)
        )

    def start(self, timeout: float | None, buffersize: int | None, keep: object) -> Iterator[Any]:
        """`keep` is not garbage while items are unread."""
        deadline = deadline_after(timeout)
        self._send(buffersize or sys.maxsize)
        return self._iterate(deadline, None if buffersize is None else keep)

    def _send(self, count: int) -> None:
        while count and (items := list(itertools.islice(self._inputs, min(count, self._block)))):
            count -= len(items)
            for sent in self._items.send(items):
                last = self._order[-1] if self._order else None
                if isinstance(sent, Exception):
                    self._inputs = iter(())
                elif isinstance(last, tuple) and (last[0], last[1].stop) == (
                    sent[0],
                    sent[1].start,
                ):
                    self._order[-1] = sent[0], range(last[1].start, sent[1].stop)
                    continue
                self._order.append(sent)

    def _iterate(self, deadline: float, refills: object) -> Iterator[Any]:
        chunked, results = self._chunked, None
        rest: Iterator[int] = iter(())
        try:
            while self._order:
                if isinstance(sent := self._order.popleft(), Exception):
                    raise sent
                results, take = sent[0], sent[0].arrived.pop
                for place in (rest := iter(sent[1])):
                    result = take(place, None)
                    if result is None:
                        result = results.wait(place, deadline)
                    if callable(result):
                        raise result()
                    if refills:
                        self._send(1)
                    if chunked:
                        yield from load_result(result)
                    else:
                        yield load_result(result)
        finally:
            unwanted: dict[FixedGroup, list[int]] = collections.defaultdict(list)
            if results:
                unwanted[results.group] += [] if results.awaited is None else [results.awaited]
                unwanted[results.group] += rest
            for later in self._order:
                if isinstance(later, tuple):
                    unwanted[later[0].group] += later[1]
            for group, places in unwanted.items():
                if places:
                    self._cancel(group, places)
