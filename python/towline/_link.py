"""One bidirectional stream to the coordinator, opened again whenever it breaks."""

from __future__ import annotations

import functools
import queue
import random
import threading
from typing import Protocol

from towline._channel import Channel, Duplex
from towline._duplex import Write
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
        self._rung = False
        self._write: Write | None = None  # While no write is in flight.
        self._duplex: Duplex | None = None

    def start(self) -> None:
        """Begins to connect, unless it has. Not from two threads at once."""
        if self._thread.ident is None:
            self._thread.start()

    def flush(self) -> None:
        """Says that the peer may have a message. Needs the peer's lock."""
        if self._write and self._bell and not self._rung:
            self._bell.put(None)
            self._rung = True

    def hold(self) -> None:
        """Makes `flush` wake no thread, because `flush_now` follows before the lock is released."""
        self._rung = True

    def flush_now(self) -> None:
        """As `flush`, but this thread asks the peer and writes. Not for a finalizer."""
        self._rung = False
        try:
            if (write := self._write) and (data := self._peer.next_message()) is not None:
                self._write = None
                write(data)
        except BaseException:  # Such as Ctrl-C. What was lost goes again, on the next stream.
            if self._duplex:
                self._duplex.cancel()
            raise

    def stop(self) -> None:
        """Cancels the stream and waits for the link's thread. Not with the peer's lock held."""
        self._stopping.set()
        if duplex := self._duplex:
            duplex.cancel()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _on_writable(self, bell: queue.SimpleQueue[None], write: Write) -> None:
        with self._peer.lock:
            if self._bell is bell:
                self._write = write
                self.flush_now()

    def _answer(self, bell: queue.SimpleQueue[None]) -> None:
        while True:
            bell.get()
            with self._peer.lock:
                if self._bell is not bell:
                    return
                self.flush_now()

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
            self._bell, self._rung = bell, False
            self._peer.on_connect()
        try:
            threading.Thread(
                target=self._answer, args=[bell], name="towline-bell", daemon=True
            ).start()
            on_writable = functools.partial(self._on_writable, bell)
            self._duplex = self._channel.stream(self._method, on_writable)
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
                self._bell = self._write = None
            bell.put(None)
