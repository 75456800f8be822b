"""Bounded queues, in memory or on a coordinator, with one interface."""

from towline.queues.blocking import Consumer, Exchange, Producer, Queue
from towline.queues.queue import AsyncConsumer, AsyncExchange, AsyncProducer, AsyncQueue
from towline.queues.store import Item, QueueOptions

__all__ = [
    "AsyncConsumer",
    "AsyncExchange",
    "AsyncProducer",
    "AsyncQueue",
    "Consumer",
    "Exchange",
    "Item",
    "Producer",
    "Queue",
    "QueueOptions",
]
