"""One bidirectional stream to the coordinator, opened again whenever it breaks."""

from __future__ import annotations

import queue
import random
import threading
from collections.abc import Iterator
from typing import Protocol

from towline._channel import Channel, Duplex
from towline.errors import InternalError, TowlineError, UnavailableError

SHORTEST_PAUSE_SECONDS = 0.01
LONGEST_PAUSE_SECONDS = 1.0


class Peer(Protocol):
    """What speaks through a link. The link's threads call it with `lock` held."""

    @property
    def lock(self) -> threading.RLock: ...

    def on_connect(self) -> None:
        """A stream begins. It may turn out that nobody is at the other end."""

    def next_message(self) -> bytes | None:
        """What to write, if anything. Asked after each write, and after `Link.flush`."""

    def on_message(self, data: bytes) -> None:
        """Raising a TowlineError ends the stream."""

    def on_disconnect(self, error: TowlineError) -> bool:
        """Returns whether to connect again. It also comes if no stream could begin."""


class Link:
    """Has one write in flight, so whatever the peer gathers meanwhile leaves as one message."""

    def __init__(self, channel: Channel, method: str, peer: Peer) -> None:
        self._channel = channel
        self._method = method
        self._peer = peer
        self._thread = threading.Thread(target=self._run, name="towline-link", daemon=True)
        self._stopping = threading.Event()
        # A queue's `put`, unlike a condition, can be neither cut short by Ctrl-C nor deadlocked by
        # a finalizer. Each stream has its own.
        self._bell: queue.SimpleQueue[None] | None = None
        self._idle = False
        self._duplex: Duplex | None = None

    def start(self) -> None:
        """Begins to connect, unless it has. Not from two threads at once."""
        if self._thread.ident is None:
            self._thread.start()

    def flush(self) -> None:
        """Says that the peer may have a message. Needs the peer's lock."""
        if self._idle and self._bell:
            self._bell.put(None)
            self._idle = False

    def stop(self) -> None:
        """Cancels the stream and waits for the link's thread. Not with the peer's lock held."""
        self._stopping.set()
        if duplex := self._duplex:
            duplex.cancel()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _requests(self, bell: queue.SimpleQueue[None]) -> Iterator[bytes]:
        while True:
            with self._peer.lock:
                if self._bell is not bell:
                    return
                data = self._peer.next_message()
                self._idle = data is None
            if data is None:
                bell.get()
            else:
                yield data

    def _run(self) -> None:
        pause = SHORTEST_PAUSE_SECONDS
        jitter = random.Random()  # Not the user's generator, whose sequence must not change.
        while True:
            heard, error = self._converse()
            with self._peer.lock:
                if self._stopping.is_set() or not self._peer.on_disconnect(error):
                    return
            pause = SHORTEST_PAUSE_SECONDS if heard else min(2 * pause, LONGEST_PAUSE_SECONDS)
            # The jitter keeps a thousand workers from returning in the same instant.
            if self._stopping.wait(pause * jitter.uniform(0.5, 1.0)):
                return

    def _converse(self) -> tuple[bool, TowlineError]:
        """Runs one stream. Returns whether the coordinator was heard, and why the stream ended."""
        heard = False
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._peer.lock:
            self._bell, self._idle = bell, False
            self._peer.on_connect()
        try:
            self._duplex = self._channel.stream(self._method, self._requests(bell))
            if self._stopping.is_set():
                self._duplex.cancel()
            for data in self._duplex:
                heard = True
                with self._peer.lock:
                    self._peer.on_message(data)
            return heard, UnavailableError("the coordinator ended the stream")
        except TowlineError as error:
            return heard, error.with_traceback(None)
        except Exception as error:  # Without this thread, every call would hang.
            failure = InternalError(f"cannot handle a message of the coordinator: {error!r}")
            failure.__cause__ = error
            return heard, failure
        finally:
            if self._duplex:
                self._duplex.cancel()
            with self._peer.lock:
                self._bell = None
            bell.put(None)
