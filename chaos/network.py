"""Hosts on one machine: network namespaces on a bridge of their own, with no route to anywhere else. Needs root."""

import ctypes
import itertools
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

_CLONE_NEWNET = 0x40000000
_HOOK = "type filter hook input priority 0"
HUB = "hub"


class NetworkUnavailable(Exception):
    pass


class Network:
    def __init__(self, hosts: Sequence[str]) -> None:
        self.hosts = [HUB, *hosts]
        self._tables = itertools.count()

    def address(self, host: str) -> str:
        return f"198.18.0.{self.hosts.index(host) + 1}"

    def on(self, host: str) -> list[str]:
        """The start of a command that runs there."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def _namespace(self, host: str) -> str:
        return f"durable-{os.getpid()}-{host}"

    @contextmanager
    def joined(self) -> Iterator["Network"]:
        """Make the hosts. For the length of the block this thread, and what it starts, are on the hub."""
        if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
            raise NetworkUnavailable("Several hosts need root, and Debian's iproute2 and nftables.")
        with ExitStack() as stack:
            for host in self.hosts:
                _run("ip", "netns", "add", self._namespace(host))
                stack.callback(_run, "ip", "netns", "delete", self._namespace(host))
                self._wire(host)
            home = stack.enter_context(open("/proc/thread-self/ns/net"))
            with open(f"/run/netns/{self._namespace(HUB)}") as hub:
                _move_to(hub.fileno())
            stack.callback(_move_to, home.fileno())
            yield self

    def _wire(self, host: str) -> None:
        if host == HUB:
            self._ip(HUB, "link add eth0 type bridge")
        else:
            self._ip(HUB, f"link add name to-{host} type veth peer name eth0 netns {self._namespace(host)}")
            self._ip(HUB, f"link set to-{host} master eth0 up")
        self._ip(host, f"address add {self.address(host)}/24 dev eth0", "link set eth0 up", "link set lo up")

    @contextmanager
    def losing(self, host: str, *, arriving: int, leaving: int) -> Iterator[None]:
        """Drop that percentage of the packets to the host, and from it. Neither end is told."""
        table = f"ip faults{next(self._tables)}"
        for each in self.hosts:
            which, share = ("iifname eth0", arriving) if each == host else (f"ip saddr {self.address(host)}", leaving)
            chance = f"numgen random mod 100 < {share}" if share < 100 else ""
            self._nft(each, f"table {table} {{ chain arriving {{ {_HOOK}; {which} {chance} drop; }}; }}")
        try:
            yield
        finally:
            for each in self.hosts:
                self._nft(each, f"delete table {table}")

    def _ip(self, host: str, *commands: str) -> None:
        for command in commands:
            _run("ip", "-netns", self._namespace(host), *command.split())

    def _nft(self, host: str, command: str) -> None:
        _run(*self.on(host), "nft", command)


def _run(*command: str) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise NetworkUnavailable(f"`{' '.join(command)}` failed: {done.stderr.strip()}")


def _move_to(namespace: int) -> None:
    # os.setns() needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise NetworkUnavailable(f"setns failed: {os.strerror(ctypes.get_errno())}")
