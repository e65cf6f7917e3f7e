"""Throwaway databases on PostgreSQL and in SQLite files, and the CPU time that PostgreSQL spends."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import psutil
import psycopg

from benchmarks.processes import cpu_seconds
from tools.postgres import Cluster


class Postgres:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def url(self, name: str) -> str:
        return self.cluster.url(name)

    def create(self, name: str, template: str | None = None) -> None:
        self.query(f'CREATE DATABASE "{name}" TEMPLATE "{template or "template1"}"')
        # Otherwise one trial could pay for flushing what the one before it wrote.
        self.query("CHECKPOINT")

    def drop(self, name: str) -> None:
        self.query(f'DROP DATABASE "{name}" WITH (FORCE)')

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.cluster.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def cpu_seconds(self) -> float:
        """The CPU time of the whole server so far, including its processes that have exited."""
        pid = int((self.cluster.folder / "data/postmaster.pid").read_text().split()[0])
        postmaster = psutil.Process(pid)
        total = cpu_seconds(pid)
        for child in postmaster.children():
            with contextlib.suppress(OSError):
                total += cpu_seconds(child.pid)
        exited = postmaster.cpu_times()
        return total + exited.children_user + exited.children_system


class Sqlite:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def url(self, name: str) -> str:
        return f"sqlite:///{self.folder / name / 'db.sqlite3'}"

    def create(self, name: str, template: str | None = None) -> None:
        if template:
            shutil.copytree(self.folder / template, self.folder / name)
        else:
            (self.folder / name).mkdir()

    def drop(self, name: str) -> None:
        shutil.rmtree(self.folder / name)
