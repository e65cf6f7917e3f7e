"""The relay through which the tests and the chaos campaign break connections."""

import socket

from tests.helpers.processes import PATIENCE
from tools.relay import Relay


def test_it_goes_on_accepting_after_clients_that_hang_up_at_once():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        with Relay(f"postgres://someone@127.0.0.1:{server.getsockname()[1]}") as relay:
            for _ in range(300):
                socket.create_connection(("127.0.0.1", relay.port)).close()
                server.accept()[0].close()
            with socket.create_connection(("127.0.0.1", relay.port)) as client, server.accept()[0] as served:
                client.sendall(b"!")
                assert served.recv(1) == b"!"
