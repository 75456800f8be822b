"""A middleware that runs on a worker, in any language."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Unpack

from towline._base.waiting import block, deadline_after, until
from towline._session.futures import given_up_on_error
from towline.client import Client
from towline.codec import Packet
from towline.middleware._context import Context
from towline.middleware._halves import Middleware, begin, check_middleware
from towline.middleware._values import decode, encode
from towline.options import SubmitOptions, check_names
from towline.v1.middleware_pb2 import ChainContext, ContextChanges
from towline.worker.handlers import handler as declare_handler


def _encode_all(fields: Mapping[str, object]) -> dict[str, Packet]:
    return {name: encode(value, f"the context's field `{name}`") for name, value in fields.items()}


def _decode_all(fields: Mapping[str, Packet]) -> dict[str, object]:
    return {name: decode(packet) for name, packet in fields.items()}


def remote(
    client: Client,
    handler: str,
    *,
    fields: Iterable[str] | None = None,
    timeout: float | None = None,
    **options: Unpack[SubmitOptions],
) -> Middleware:
    """A middleware whose front half is a task, for a handler that `serve` has made.

    The handler gets the context, or only its `fields`, and what it changes is applied at once. The
    task is cancelled if the step fails, the chain stops, or `timeout` seconds pass.
    """
    check_names(options, SubmitOptions.__annotations__)
    names = None if fields is None else {fields} if isinstance(fields, str) else set(fields)

    def remote(context: Context) -> None:
        deadline = deadline_after(timeout)
        with context.atomic():
            sent = {name: context[name] for name in context if names is None or name in names}
            message = ChainContext(
                total_step=context.total_step, fields=_encode_all(sent), kept=sorted(context.kept)
            )
        task = client.submit(
            None, handler, message, returns=ContextChanges, timeout=timeout, **options
        )
        with given_up_on_error([task.aio]):
            changed = task.aio._signal()
            with context.on_failure(changed.notify):
                block(
                    until(lambda: task.done() or context.failure is not None, [changed], deadline)
                )
            if context.failure is not None and not task.done():
                raise CancelledError(f"the task of `{handler}` was cancelled: {context.failure!r}")
            changes = task.result(timeout=0)
        values = _decode_all(changes.fields)
        with context.atomic():
            context.update(values)
            context.keep(*changes.kept)
            for name in changes.erased:
                context.pop(name, None)

    remote.__name__ = f"remote {handler}"
    return remote


def serve(name: str, middleware: Middleware) -> Callable[[ChainContext], ContextChanges]:
    """Declares and returns the handler that `remote(client, name)` calls. It runs both halves."""
    check_middleware(middleware)

    def run(message: ChainContext) -> ContextChanges:
        context = Context(_decode_all(message.fields), keep=message.kept)
        context._total_step = message.total_step
        # Not the packets that came: another language can spell the same value differently.
        before = _encode_all(context)
        begin(middleware, context)()
        context._raise_failure()
        after = _encode_all(context)
        return ContextChanges(
            fields={
                field: packet for field, packet in after.items() if before.get(field) != packet
            },
            erased=sorted(before.keys() - after.keys()),
            kept=sorted(context.kept.difference(message.kept)),
        )

    return declare_handler(name)(run)
