"""Which GPUs the handlers of a worker have, and which of them each process gets.

CUDA reads its variable once in a process, and keeps memory until that ends. So a GPU belongs to one
process for all its life.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from towline.errors import InvalidArgumentError

RESOURCE = "gpu"

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_MAX_GPUS = 1024
_CUDA_ERROR_NOT_INITIALIZED = 3


class Gpus(NamedTuple):
    ids: Sequence[str] = ()  # Distinct, as the variable names them: numbers or UUIDs.
    exclusive: bool = False  # A process sees only its own from the start.
    listed: bool = False  # They are from `--gpus`.

    def deal(self, number: int, count: int) -> Share:
        """Sets up this process, which has that number among `count`."""
        share = Share(self.ids[number::count], is_shown=self.exclusive or len(self.ids) == 1)
        # As nvidia-smi numbers them. An inherited list is in the order that CUDA has now.
        if self.listed and _VARIABLE not in os.environ:
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if self.exclusive:
            os.environ[_VARIABLE] = ",".join(share.ids)
        return share


class Share:
    """The GPUs of this process. Unless `is_shown`, it sees others too until a task needs them."""

    def __init__(self, ids: Sequence[str] = (), *, is_shown: bool = True) -> None:
        self.ids = ids
        self._is_shown = is_shown

    def claim(self) -> str:
        """For a task that holds GPUs, one at a time. Returns why it cannot have them, or ""."""
        own, seen = ",".join(self.ids), os.environ.get(_VARIABLE, "")
        if not self._is_shown and seen != own and _has_cuda_started():
            return (
                f"this process cannot give the task a GPU of its own, since it has used CUDA with "
                f"{_VARIABLE}={seen} already; start the worker with --gpus {seen}"
            )
        if not self._is_shown:
            os.environ[_VARIABLE] = own
            self._is_shown = True
        return ""


def list_visible() -> list[str] | None:
    """Those in this process's variable, if it has one."""
    return _parse(os.environ[_VARIABLE]) if _VARIABLE in os.environ else None


def choose(wanted: str | None, declared: int | None) -> Gpus:
    """By the rules for commands, as ChooseGpus has them in C++.

    `wanted` is a list such as "0,1", of members of this process's variable or else of places in it.
    Without one they are the first `declared`, and without that all of the variable's. Raises
    InvalidArgumentError if the three disagree.
    """
    visible = list_visible()
    if wanted is not None:
        ids = _parse_wanted(wanted, visible)
    elif visible is not None:
        ids = visible[:declared]
    else:
        ids = [str(number) for number in range(min(declared or 0, _MAX_GPUS))]
    if declared not in (None, len(ids)):
        source = _VARIABLE if wanted is None else "the list of GPUs"
        raise InvalidArgumentError(
            f"the resource gpu={declared} does not match the {len(ids)} in {source}; "
            "leave the resource out"
        )
    listed = wanted is not None
    return Gpus(ids, listed or declared is not None, listed)


def _parse(text: str) -> list[str]:
    """As CUDA does, this stops at what is no GPU, such as "-1"."""
    ids = []
    for word in map(str.strip, text.split(",")):
        if not (word.isdecimal() or word.startswith(("GPU-", "MIG-"))):
            break
        ids.append(str(int(word)) if word.isdecimal() else word)
    return list(dict.fromkeys(ids))


def _parse_wanted(text: str, visible: list[str] | None) -> list[str]:
    ids = _parse(text)
    if len(ids) != text.count(",") + 1:
        raise InvalidArgumentError(
            f"the GPUs `{text}` are not distinct numbers or UUIDs, such as 0,1"
        )
    if visible is None or set(ids) <= set(visible):
        return ids
    if not all(place.isdecimal() and int(place) < len(visible) for place in ids):
        raise InvalidArgumentError(
            f"the GPUs {text} are not among {_VARIABLE}={','.join(visible)}; "
            "name some of those, or unset it"
        )
    return [visible[int(place)] for place in ids]


def _has_cuda_started() -> bool:
    """Asks the driver, if this process has loaded it. That does not start it."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED
