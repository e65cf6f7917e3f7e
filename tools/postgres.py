"""A throwaway PostgreSQL cluster on loopback, for the tests, the chaos campaign and the benchmarks."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self


class PostgresUnavailable(Exception):
    pass


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def find_binaries() -> Path:
    # Debian keeps the server's programs off the PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        raise PostgresUnavailable("initdb was not found. Install the PostgreSQL server, or set DATABASE_URL.")
    return Path(initdb).resolve().parent


class Cluster:
    """`with Cluster() as cluster:` serves `cluster.url()`. Keyword arguments are server settings."""

    def __init__(self, **settings: object) -> None:
        self.binaries = find_binaries()
        self.address, self.port = "127.0.0.1", free_port()
        self.settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
        # PostgreSQL refuses to run as root.
        self.owner = "postgres" if os.geteuid() == 0 else None
        self.prefix = ["setpriv", "--reuid=postgres", "--regid=postgres", "--init-groups"] if self.owner else []

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="durable-postgres-"))
        try:
            if self.owner:
                shutil.chown(self.folder, self.owner)
            self._run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
            self.configure(**self.settings, port=self.port)
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        if (self.folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def configure(self, **settings: object) -> None:
        with (self.folder / "data/postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def url(self, database: str = "postgres") -> str:
        return f"postgres://postgres@{self.address}:{self.port}/{database}"

    def create_database(self, name: str) -> str:
        self._run("createdb", "-h", self.address, "-p", str(self.port), "-U", "postgres", name)
        return self.url(name)

    def start(self) -> None:
        self._run("pg_ctl", "-D", "data", "-l", "server.log", "-w", "start")

    def stop(self, mode: str = "fast") -> None:
        self._run("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def _run(self, program: str, *arguments: str) -> None:
        command = [*self.prefix, self.binaries / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise PostgresUnavailable(f"{program} failed: {done.stderr.strip()}")


class ClusterWithClock(Cluster):
    """A cluster under libfaketime, whose clock can be moved while it runs."""

    def start(self) -> None:
        library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
        if library is None:
            raise PostgresUnavailable("libfaketime was not found. Install it.")
        if not (self.folder / "offset").exists():
            self.set_offset(0)
        faked = [
            "env",
            f"LD_PRELOAD={library}",
            f"FAKETIME_TIMESTAMP_FILE={self.folder / 'offset'}",
            "FAKETIME_NO_CACHE=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
        ]
        command = [*self.prefix, *faked, self.binaries / "pg_ctl", "-D", "data", "-l", "server.log", "-w", "start"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def set_offset(self, seconds: int) -> None:
        """Set the server's clock this far ahead of the machine's."""
        (self.folder / "next offset").write_text(f"{seconds:+d}\n")
        (self.folder / "next offset").replace(self.folder / "offset")
