"""What a module is made with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

from towline._base.limits import check_limit
from towline.errors import InvalidArgumentError
from towline.options import check_names
from towline.pipeline.join import JoinPolicy
from towline.queues import Queue
from towline.queues.store import Store

_MAX_QUEUES = 64
_MAX_PASSES = 16384


class ModuleOptions(TypedDict, total=False):
    """Queues can be in memory or on a coordinator, but not of two clients."""

    # At most 64 each. An input's name is its queue's, unless they come as a mapping. A module
    # without inputs is a source: its step is called until it returns END.
    inputs: Sequence[Queue] | Mapping[str, Queue]
    outputs: Sequence[Queue]

    join: JoinPolicy  # Default: JoinAny().

    # Called once, by the first spin. If it raises, the module ends, and a restart tries again.
    initializer: Callable[[], object]

    # Gets the input packets of each failed pass, with the error in the metadata "towline.error".
    failed_inputs: Queue

    # For a step that returns futures: how many passes may be unfinished (1), and whether outputs
    # keep the order of the inputs (True). A finished pass that waits for its turn counts, but for
    # `reorder_window` of them (0).
    max_in_flight: int
    ordered: bool
    reorder_window: int

    # The most that it takes from an input at once (1,024). Within that it takes a few milliseconds
    # of work, so one item at a time if the step is slow.
    max_prefetch: int

    # For a source that gives the same outputs whenever its process is started. Those that a queue
    # has already had from a module of this name are left out.
    deterministic: bool

    slow_callback: float  # A callback that takes more seconds (0.1) draws a warning.
    profile: bool  # Measure the time of each pass.


class Wiring:
    """A module's queues. Making it checks the options."""

    def __init__(self, name: str, options: ModuleOptions) -> None:
        check_names(options, ModuleOptions.__annotations__)
        inputs = options.get("inputs", ())
        named = inputs.items() if isinstance(inputs, Mapping) else [(q.name, q) for q in inputs]
        self.inputs: dict[str, Store] = {key: queue.aio.store for key, queue in named}
        self.outputs: list[Store] = [queue.aio.store for queue in options.get("outputs", ())]
        failed = options.get("failed_inputs")
        self.failed_inputs = failed.aio.store if failed else None
        self.sinks = self.outputs + ([self.failed_inputs] if self.failed_inputs else [])

        sources = list(self.inputs.values())
        check_limit("a module's inputs", len(sources), _MAX_QUEUES, "queues")
        check_limit("a module's outputs", len(self.sinks), _MAX_QUEUES, "queues")
        counts = [options.get("max_in_flight", 1), options.get("max_prefetch", 1)]
        for is_wrong, what in [
            (not name, "it needs a name"),
            (len(sources) < len(inputs), "two inputs have one name; pass them as a dict"),
            (len(set(sources)) < len(sources), "a queue is among its inputs twice"),
            (len(set(self.sinks)) < len(self.sinks), "a queue is among its outputs twice"),
            (len({s.home for s in sources + self.sinks} - {None}) > 1, "it has two clients"),
            (sources and options.get("deterministic"), "only a source can be `deterministic`"),
            (
                not all(1 <= count <= _MAX_PASSES for count in counts),
                f"max_in_flight and max_prefetch must be from 1 to {_MAX_PASSES}",
            ),
            (
                not 0 <= options.get("reorder_window", 0) <= _MAX_PASSES,
                f"reorder_window must be from 0 to {_MAX_PASSES}",
            ),
        ]:
            if is_wrong:
                raise InvalidArgumentError(f"module `{name}`: {what}")
