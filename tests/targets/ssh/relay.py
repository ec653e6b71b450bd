"""A TCP relay on loopback, which fails in the ways that a network does."""

import contextlib
import socket
import threading


class _Connection:
    def __init__(self, near, port):
        self.far = socket.create_connection(("127.0.0.1", port))
        self.near = near
        #: The ends from which nothing gets through.
        self.muted = set()
        self.has_lost_a_request = False
        self.pumps = [
            threading.Thread(target=self._pump, args=ends)
            for ends in ((self.near, self.far), (self.far, self.near))
        ]
        for pump in self.pumps:
            pump.start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(1 << 16):
                if source not in self.muted:
                    sink.sendall(piece)
                elif source is self.near:
                    self.has_lost_a_request = True
        self.cut()

    def cut(self):
        for end in (self.near, self.far):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay:
    """Each fault befalls the connections that are open, and spares later ones."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._acceptor = threading.Thread(target=self._accept)
        self._connections = []
        self.host = f"ssh://127.0.0.1:{self._listener.getsockname()[1]}"
        #: While it is true, new connections are closed at once.
        self.is_down = False

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for connection in self._connections:
            for pump in connection.pumps:
                pump.join()
            connection.near.close()
            connection.far.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_down:
                    near.close()
                else:
                    self._connections.append(_Connection(near, self._port))

    def lose_replies(self):
        for connection in self._connections:
            connection.muted.add(connection.far)

    def freeze(self):
        """Nothing passes, and neither side is told."""
        for connection in self._connections:
            connection.muted |= {connection.near, connection.far}

    def has_lost_a_request(self):
        return any(connection.has_lost_a_request for connection in self._connections)

    def cut(self):
        for connection in list(self._connections):
            connection.cut()
