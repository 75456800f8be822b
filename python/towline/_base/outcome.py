"""What the error of a call that has given up says about the call's effect.

client/internal/outcome.cc has the same advice.
"""

from __future__ import annotations

import asyncio
import enum
from typing import TypeVar

from towline.errors import DeadlineExceededError, TaskError, TowlineError, UnavailableError
from towline.v1 import coordinator_pb2 as pb

E = TypeVar("E", bound=BaseException)

# What a call raises when it gives up, as opposed to being refused.
GAVE_UP = (DeadlineExceededError, UnavailableError, KeyboardInterrupt, asyncio.CancelledError)


class Reach(enum.IntEnum):
    """How far a request has got. Of several, the greatest says the most."""

    REFUSED = enum.auto()
    UNSENT = enum.auto()
    SENT = enum.auto()  # It may have taken effect.


# How to repeat a Submit: of anonymous tasks or children, of tasks with keys or indices, of others.
REPEAT_OWN_TASKS = "a task may have run, so repeat only what may run twice"
REPEAT_NAMED_TASKS = "repeat the call with the same keys or first_index, which adds no task twice"
REPEAT_UNNAMED_TASKS = (
    "to add no task twice, repeat the call with first_index set to the group's first_index plus "
    "the number of tasks that it had before; where others add to the group too, always give keys"
)

_SAFE = "the call is safe to repeat"
_ADVICE = {
    **dict.fromkeys(
        ["cancel", "drain_worker", "open_queue", "close_queue", "finish_team", "leave_team"], _SAFE
    ),
    **dict.fromkeys(
        ["release", "delete_topic", "delete_queue"], f"{_SAFE} until the name is used again"
    ),
    "retry": "look at the tasks first, since a repeat also runs those that have failed again",
    "publish": "look at the topic first, since a repeat may publish the events twice",
    "exchange": "a repeat may put the items twice; only a named producer can be run again safely",
}

_WITHDRAWN = "the request was withdrawn unsent"
_UNKNOWN = "the outcome is unknown"


def how_to_repeat(request: pb.Call) -> str:
    """Empty for a request that changes nothing."""
    method = request.WhichOneof("request") or ""
    if method == "submit":
        submit = request.submit
        if submit.group.token or submit.group.HasField("parent"):
            return REPEAT_OWN_TASKS
        named = submit.keys or submit.HasField("first_index")
        return REPEAT_NAMED_TASKS if named else REPEAT_UNNAMED_TASKS
    # If an exchange took effect, a repeat finds the items that it acknowledges gone.
    if request.exchange.acks:
        return _SAFE
    if method == "publish" and not request.publish.publisher:  # It only configures its topic.
        return _SAFE
    return _ADVICE.get(method, "")


def explain_unsent(error: BaseException) -> None:
    """For a call that has given up before it had a request, as during an upload."""
    explain(error, Reach.UNSENT, _SAFE)


def explain(error: E, reach: Reach, advice: str) -> E:
    """Adds to `error` that the request was withdrawn, or else that its outcome is unknown.

    That replaces what it said of a part of the request. A refusal says it all, and so does the
    error of a request without `advice`. Ctrl-C and other foreign errors get a note.
    """
    if reach is Reach.REFUSED or not advice:
        return error
    outcome = _WITHDRAWN if reach is Reach.UNSENT else f"{_UNKNOWN}: {advice}"
    if isinstance(error, TowlineError) and not isinstance(error, TaskError):
        cause = str(error).partition(f"; {_UNKNOWN}")[0].removesuffix(f"; {_WITHDRAWN}")
        error.args = (f"{cause}; {outcome}",)
    else:
        error.add_note(f"Towline: {outcome}")
    return error
