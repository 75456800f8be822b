"""Loops of middlewares, alone or in a team of processes. See docs/python-middleware.md."""

from towline.middleware._chain import Chain, Wrapper
from towline.middleware._context import Context
from towline.middleware._halves import Back, Middleware, parallel, serial, wrap
from towline.middleware._lock import Lock
from towline.middleware._mailbox import NODE_LOST, Event
from towline.middleware._node import Node
from towline.middleware._remote import remote, serve

__all__ = [
    "NODE_LOST",
    "Back",
    "Chain",
    "Context",
    "Event",
    "Lock",
    "Middleware",
    "Node",
    "Wrapper",
    "parallel",
    "remote",
    "serial",
    "serve",
    "wrap",
]
