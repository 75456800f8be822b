"""How an Executor's calls are run."""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from towline.worker import gpus


class CallOptions(TypedDict, total=False):
    """What `Executor` and `Executor.options` take.

    Attributes:
        retries: How often a call is run again after an exception, a crash or a time-out.
        timeout: The seconds after which a running call's process is killed.
        priority: Waiting calls of a higher priority start first.
        resources: The units of its worker's resources that a call holds while it runs.
        required_labels: What a worker must have to be given a call.
        fetch: With False, a large value stays where it is until `result` asks for it.
        version: With `group`, what identifies a function in place of its code.
    """

    retries: int
    timeout: float | None
    priority: int
    resources: Mapping[str, int]
    required_labels: Mapping[str, str]
    fetch: bool
    version: str | int | None


class Settings(NamedTuple):
    """An Executor's arguments."""

    endpoint: dict[str, Any]
    patience: float
    max_workers: int | None = None
    capacity: Mapping[str, int] = types.MappingProxyType({})
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    py_modules: tuple[str, ...] = ()
    max_tasks: int = 0
    group: str | None = None
    data: str | None = None  # The folder of an embedded one's group.
    is_nested: bool = False  # It is that of `current_executor`.

    @property
    def is_embedded(self) -> bool:
        return self.endpoint["address"] is None and self.endpoint["join"] is None


def check_count(name: str, value: object, least: int, most: float = (1 << 31) - 1) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value.__index__() <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")


def check_standard(name: str, value: object, rule: str, most: float = sys.maxsize) -> None:
    """Checks a count that ProcessPoolExecutor has too, with its messages."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer{' or None' * (name == 'buffersize')}")
    if value.__index__() < 1:
        raise ValueError(f"{name} must be {rule}")
    check_count(name, value, 1, most)


def check_gpus(capacity: Mapping[str, int]) -> None:
    visible, wanted = gpus.list_visible(), capacity.get(gpus.RESOURCE, 0)
    if visible is not None and wanted > len(visible):
        raise ValueError(
            f"the capacity is {wanted} GPUs, but CUDA_VISIBLE_DEVICES has {len(visible)}"
        )


def merge(base: CallOptions, more: CallOptions, capacity: Mapping[str, int] | None) -> CallOptions:
    """Checks `more`, and adds it to `base`. `capacity` is that of an embedded Executor."""
    if unknown := more.keys() - CallOptions.__optional_keys__:
        known = ", ".join(sorted(CallOptions.__optional_keys__))
        raise TypeError(f"there is no option {min(unknown)!r}; the options of a call are {known}")
    merged = base | more
    merged["resources"] = dict(merged.get("resources") or {})
    merged["required_labels"] = dict(merged.get("required_labels") or {})
    check_count("retries", merged.get("retries", 0), 0)
    check_count("priority", merged.get("priority", 0), -(1 << 31))
    if (timeout := merged.get("timeout")) is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be over 0 seconds, or None, not {timeout}")
    if not isinstance(version := merged.get("version"), str | int | None):
        raise TypeError(f"version must be a string or an integer, not {version!r}")
    for name, units in merged["resources"].items():
        check_count(f"the resource {name!r}", units, 0)
        if capacity is not None and units > capacity.get(name, 0):
            raise ValueError(
                f"a call needs {units} of the resource {name!r}, and this Executor has "
                f"{capacity.get(name, 0)}; declare it with Executor(capacity={{{name!r}: N}})"
            )
    names = [*merged["resources"], *merged["required_labels"]]
    texts = [*names, *merged["required_labels"].values()]
    if not all(names) or not all(
        isinstance(t, str) and t.isprintable() and len(t.encode()) <= 256 for t in texts
    ):
        raise ValueError("resources, labels and their values are printable text of 1 to 256 bytes")
    if max(len(merged["resources"]), len(merged["required_labels"])) > 32:
        raise ValueError("a call has at most 32 resources, and as many labels")
    if capacity is not None:
        merged["required_labels"] = {}  # There is no other machine to prefer.
    return merged
