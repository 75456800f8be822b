"""A loopback TCP proxy whose connections can be cut, or go silent."""

import contextlib
import socket
import threading


def _hang_up(*connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._connections = []
        self.flowing = threading.Event()  # While it is clear, nothing gets through.
        self.flowing.set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._accept)
        self._thread.start()

    def cut(self):
        """Ends every connection, and loses what was on its way."""
        _hang_up(*self._connections)

    def close(self):
        _hang_up(self._listener)
        self._thread.join()
        self.cut()
        self.flowing.set()
        for connection in [self._listener, *self._connections]:
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                self._connections += [near, far]
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.flowing.wait()
                sink.sendall(data)
        _hang_up(source, sink)
