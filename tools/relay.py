"""A TCP relay on loopback, between clients and a PostgreSQL server, that fails as networks and proxies do."""

import socket
import threading
from contextlib import suppress
from typing import Self
from urllib.parse import urlsplit


class Link:
    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        # Its client_port in pg_stat_activity.
        self.port = server.getsockname()[1]
        # The ends that have hung up.
        self.left: set[socket.socket] = set()
        # Nothing more is forwarded, not even the news that one side has closed.
        self.silent = False
        # The client has sent this text since its last COMMIT.
        self.marked = False

    @property
    def client_has_left(self) -> bool:
        return self.client in self.left

    @property
    def server_has_left(self) -> bool:
        return self.server in self.left


class Relay:
    """`with Relay(url) as relay:` serves `relay.url`. It reads the traffic, so clients must not use TLS."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._target = parts.hostname, parts.port or 5432
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{self.port}").geturl()
        # The connections on which a COMMIT was lost.
        self.lost: list[Link] = []
        self._links: list[Link] = []
        self._commit_after: bytes | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for each in (self._listener, *(end for link in list(self._links) for end in (link.client, link.server))):
            _close(each)

    @property
    def lost_commits(self) -> int:
        return len(self.lost)

    def silence(self) -> list[Link]:
        """Stop forwarding on the connections that are open, keep them open, and return them. New ones work."""
        links = list(self._links)
        for link in links:
            link.silent = True
        return links

    def forget_silent(self) -> None:
        """Close the silent connections, as a server's keepalives would after some hours."""
        for link in [each for each in list(self._links) if each.silent]:
            self._drop(link)

    def lose_commit(self, after: bytes = b"") -> None:
        """Silence the next connection that sends `after` and then COMMIT, before that COMMIT reaches the server."""
        self._commit_after = after

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    link = Link(client, socket.create_connection(self._target))
                    # Before either thread starts, since the first may close both ends at once.
                    for end in (link.client, link.server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                except OSError:
                    client.close()
                    continue
                self._links.append(link)
                for source, sink in ((link.client, link.server), (link.server, link.client)):
                    threading.Thread(target=self._forward, args=[link, source, sink], daemon=True).start()

    def _forward(self, link: Link, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                if source is link.client and not link.silent:
                    self._inspect(link, data)
                if not link.silent:
                    sink.sendall(data)
        link.left.add(source)
        if not link.silent or sink in link.left:
            self._drop(link)

    def _drop(self, link: Link) -> None:
        _close(link.client), _close(link.server)
        with suppress(ValueError):
            self._links.remove(link)

    def _inspect(self, link: Link, data: bytes) -> None:
        with self._lock:
            if self._commit_after is None:
                return
            link.marked |= self._commit_after in data
            if b"COMMIT\0" in data and link.marked:
                link.silent, self._commit_after = True, None
                self.lost.append(link)
                for each in list(self._links):
                    each.marked = False


def _close(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
