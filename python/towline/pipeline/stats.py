"""What modules have done, and where their time went."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Sequence

_LOG = logging.getLogger("towline.pipeline")
_SECONDS_BETWEEN_WARNINGS = 10.0


@dataclasses.dataclass
class ModuleStats:
    """What a module has done since it was made. Times are in seconds."""

    name: str
    max_in_flight: int = 1

    outputs: int = 0
    skipped: int = 0
    failed: int = 0
    dropped: int = 0  # Input packets that the join policy dropped.

    # Callbacks that raised, and outputs that a closed or deleted queue missed.
    sink_errors: int = 0
    last_sink_error: BaseException | None = None

    elapsed: float = 0.0  # From the first spin to the end, or until now.
    busy: float = 0.0  # The sum of its passes' times, which needs `profile`.
    blocked_on_input: float = 0.0
    blocked_on_output: float = 0.0

    @property
    def passes(self) -> int:
        return self.outputs + self.skipped + self.failed

    @property
    def passes_per_second(self) -> float:
        return self.passes / self.elapsed if self.elapsed else 0.0

    @property
    def time_per_pass(self) -> float:
        return self.busy / self.passes if self.passes else 0.0


def _is_timed(module: ModuleStats) -> bool:
    """Not if it has made passes without `profile`, or has not run in this process."""
    return bool(module.busy or (module.elapsed and not module.passes))


def format_profile(modules: Sequence[ModuleStats]) -> str:
    """A table with a line for each module. If all were timed, the busiest is the bottleneck."""

    def share(module: ModuleStats, seconds: float) -> float:
        return seconds / module.elapsed if module.elapsed else 0.0

    # Not as shares of each module's own time, by which one that ended early can be the busiest.
    loads = [module.busy / module.max_in_flight for module in modules]
    all_timed = all(map(_is_timed, modules))
    width = max(len(name) for name in ["module", *(module.name for module in modules)])
    lines = [f"{'module':{width}}     passes   passes/s    ms/pass  busy  no input  no room"]
    for module, load in zip(modules, loads, strict=True):
        per_pass = f"{module.time_per_pass * 1000:.3f}" if module.busy else "-"
        busy = f"{share(module, load):.0%}" if _is_timed(module) else "-"
        lines.append(
            f"{module.name:{width}} {module.passes:10} {module.passes_per_second:10.1f} "
            f"{per_pass:>10} {busy:>5} {share(module, module.blocked_on_input):9.0%} "
            f"{share(module, module.blocked_on_output):8.0%}"
            + ("  bottleneck" if all_timed and load and load == max(loads) else "")
        )
    if not all_timed:
        lines.append("To find the bottleneck, run every module here, with `profile`.")
    return "\n".join(lines)


class Warnings:
    """Logs a module's warnings, at most one of each wording in ten seconds."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._times: dict[str, float] = {}

    def warn(self, wording: str, *values: object, error: BaseException | None = None) -> None:
        now = time.monotonic()
        if now - self._times.get(wording, -math.inf) >= _SECONDS_BETWEEN_WARNINGS:
            self._times[wording] = now
            _LOG.warning(f"module `%s`: {wording}", self._module, *values, exc_info=error)
