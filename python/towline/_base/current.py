"""The task that the running code belongs to.

The processes that run an Executor's calls use this too, so it imports little.
"""

from __future__ import annotations

import contextvars
from typing import Any

# Whoever runs a task sets this to what `current_task` is to return.
task: contextvars.ContextVar[Any] = contextvars.ContextVar("towline.task")


def current_task() -> Any:
    """The context of the handler, or of the Executor's call, that calls this.

    A handler gets a TaskContext. In an `async def`, use its attribute `aio`.
    """
    try:
        return task.get()
    except LookupError:
        raise RuntimeError(
            "current_task() was called outside a handler or an Executor's call"
        ) from None
