"""A TCP relay on loopback that a test can break."""

import contextlib
import socket
import threading


class Link:
    """One connection. Each direction can be made to lose what it carries, without a word."""

    def __init__(self, client, server):
        self.ends = [client, server]
        self.loses = {"up": False, "down": False}
        for way, source, sink in [("up", client, server), ("down", server, client)]:
            threading.Thread(target=self.carry, args=(way, source, sink), daemon=True).start()

    def carry(self, way, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.loses[way]:
                    sink.sendall(data)
            if not any(self.loses.values()):
                sink.shutdown(socket.SHUT_WR)

    def close(self):
        for end in self.ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay:
    def __init__(self, target):
        self.target = target
        self.is_open = True
        self.is_swallowing = False
        self.swallowed = []
        self.links = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                if self.is_swallowing:
                    self.swallowed.append(client)
                    continue
                try:
                    if not self.is_open:
                        raise ConnectionRefusedError
                    self.links.append(Link(client, socket.create_connection(("127.0.0.1", self.target))))
                except ConnectionError:
                    client.close()

    def lose(self, *ways):
        """The present connections go silent in these directions, and new ones fail."""
        self.is_open = False
        for link in self.links:
            link.loses.update(dict.fromkeys(ways, True))

    def swallow(self):
        """The present connections go silent, and new ones never get an answer."""
        self.is_swallowing = True
        self.lose("up", "down")

    def cut(self):
        """The present connections are closed, and new ones fail."""
        self.is_open = False
        for link in self.links:
            link.close()

    def mend(self):
        self.is_swallowing = False
        self.is_open = True

    def close(self):
        self.cut()
        for client in self.swallowed:
            client.close()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
