"""Absurd's client."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import absurd_sdk
import psycopg

from benchmarks.systems.base import Settings, System


class Absurd(System):
    tuning = {
        "throughput": {"clients": 8, "batch_size": 25, "poll_interval": 0.25},
        "waiting": {"clients": 4, "batch_size": 25, "poll_interval": 0.05},
        "awaiting": {"async_clients": 8, "concurrency": 250, "poll_interval": 0.25},
        "latency": {"clients": 1, "batch_size": 25, "poll_interval": 0.001},
        "lateness": {"clients": 2, "batch_size": 25, "poll_interval": 0.001},
        "footprint": {"clients": 1, "batch_size": 25, "poll_interval": 0.25},
    }

    def install(self) -> None:
        absurdctl = Path(sys.executable).with_name("absurdctl")
        subprocess.run([absurdctl, "init", "-d", self.url], check=True, stdout=subprocess.DEVNULL)
        absurd_sdk.Absurd(self.url).create_queue()

    def connect(self) -> None:
        self._connection = psycopg.connect(self.url, autocommit=True)
        self._client = absurd_sdk.Absurd(self._connection)

    def command(self, settings: Settings) -> list[str]:
        return ["benchmarks.systems.absurd_worker", self.url, json.dumps(settings)]

    def start(self, workflow: str, argument: int) -> str:
        return str(self._client.spawn(workflow, argument, queue="default")["task_id"])

    def signal(self, run_id: str, key: int, index: int, payload: int) -> None:
        # An event is emitted once for a name, so each signal needs its own.
        self._client.emit_event(f"{key}:{index}", payload)

    def stored(self, run_ids: Sequence[str]) -> int:
        return len(self._select("1", "t_default", run_ids))

    def parked(self, run_ids: Sequence[str]) -> int:
        return len(self._select("1", "t_default", run_ids, "state = 'sleeping'"))

    def checkpoints(self, run_ids: Sequence[str]) -> int:
        return len(self._select("1", "c_default", run_ids))

    def completed(self, run_ids: Sequence[str]) -> set[str]:
        return {row[0] for row in self._select("task_id::text", "t_default", run_ids, "state = 'completed'")}

    def results(self, run_ids: Sequence[str]) -> dict[str, Any]:
        return dict(self._select("task_id::text, completed_payload", "t_default", run_ids))

    def _select(self, columns: str, table: str, run_ids: Sequence[str], where: str = "true") -> list[Any]:
        statement = f"SELECT {columns} FROM absurd.{table} WHERE task_id = ANY(%s::uuid[]) AND {where}"
        return self._connection.execute(statement, [list(run_ids)]).fetchall()
