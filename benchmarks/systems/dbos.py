"""DBOS's client."""

import json
from collections.abc import Sequence
from typing import Any

import psycopg
import sqlalchemy
from dbos import DBOS, DBOSClient

from benchmarks.systems.base import Settings, System
from benchmarks.systems.dbos_worker import QUEUE, launch


class Dbos(System):
    tuning = {
        "throughput": {"max_executor_threads": 8, "polling_interval_sec": 0.1, "pool_pre_ping": False},
        "waiting": {"max_executor_threads": 16, "polling_interval_sec": 0.1, "pool_pre_ping": False},
        "awaiting": {"max_executor_threads": 8, "polling_interval_sec": 0.1, "pool_pre_ping": False},
        "latency": {"polling_interval_sec": 0.01, "pool_pre_ping": False},
        "lateness": {"polling_interval_sec": 0.01, "sys_db_pool_size": 4, "pool_pre_ping": False},
        "footprint": {"polling_interval_sec": 1.0, "pool_pre_ping": False},
    }

    def install(self) -> None:
        launch(self.url, self.tuning["footprint"])
        DBOS.destroy()

    def connect(self) -> None:
        self._connection = psycopg.connect(self.url, autocommit=True)
        # The client's own engine pings before every use, which costs a round trip.
        engine = sqlalchemy.create_engine(self.url.replace("postgres://", "postgresql+psycopg://"))
        self._client = DBOSClient(system_database_engine=engine)

    def command(self, settings: Settings) -> list[str]:
        return ["benchmarks.systems.dbos_worker", self.url, json.dumps(settings)]

    def start(self, workflow: str, argument: int) -> str:
        return self._client.enqueue({"workflow_name": workflow, "queue_name": QUEUE}, argument).workflow_id

    def signal(self, run_id: str, key: int, index: int, payload: int) -> None:
        self._client.send(run_id, payload)

    def stored(self, run_ids: Sequence[str]) -> int:
        return len(self._select("workflow_status", run_ids))

    def parked(self, run_ids: Sequence[str]) -> int:
        # `recv` records its deadline as a sleep before it blocks.
        return len(set(self._select("operation_outputs", run_ids, "function_name = 'DBOS.sleep'")))

    def checkpoints(self, run_ids: Sequence[str]) -> int:
        return len(self._select("operation_outputs", run_ids))

    def completed(self, run_ids: Sequence[str]) -> set[str]:
        return set(self._select("workflow_status", run_ids, "status = 'SUCCESS'"))

    def results(self, run_ids: Sequence[str]) -> dict[str, Any]:
        runs = self._client.list_workflows(workflow_ids=list(run_ids), load_input=False, load_output=True)
        return {run.workflow_id: run.output for run in runs}

    def _select(self, table: str, run_ids: Sequence[str], where: str = "true") -> list[str]:
        statement = f"SELECT workflow_uuid FROM dbos.{table} WHERE workflow_uuid = ANY(%s) AND {where}"
        return [row[0] for row in self._connection.execute(statement, [list(run_ids)])]
