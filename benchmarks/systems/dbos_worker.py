"""DBOS's workflows and its worker process: `python -m benchmarks.systems.dbos_worker URL SETTINGS`."""

import json
import signal
import sys
from collections.abc import Mapping
from typing import Any

from dbos import DBOS

from benchmarks import steps
from benchmarks.probe import Kind, mark

QUEUE = "default"

advance = DBOS.step()(steps.advance)
receive = DBOS.step()(steps.receive)
wake = DBOS.step()(steps.wake)
await_provider = DBOS.step()(steps.await_provider)


@DBOS.workflow()
def three_steps(value: int) -> int:
    for _ in range(3):
        value = advance(value)
    return value


@DBOS.workflow()
def listen(key: int) -> int:
    total = payload = 0
    while payload < steps.LAST:
        payload = receive(DBOS.recv(timeout_seconds=3600))
        total += payload
    return total


@DBOS.workflow()
def nap(key: int) -> int:
    mark(Kind.ASLEEP, key)
    DBOS.sleep(steps.SLEEP_SECONDS)
    return wake(key)


@DBOS.workflow()
def waits(key: int) -> int:
    value = advance(key)
    DBOS.sleep(steps.PAUSE_SECONDS)
    return advance(value + DBOS.recv(timeout_seconds=3600))


@DBOS.workflow()
async def awaits(value: int) -> int:
    return await await_provider(value)


def launch(url: str, settings: Mapping[str, Any]) -> None:
    DBOS(
        config={
            "name": "benchmark",
            "application_version": "1",
            "system_database_url": url.replace("postgres://", "postgresql://"),
            "log_level": "WARNING",
            "max_executor_threads": settings.get("max_executor_threads"),
            "sys_db_pool_size": settings.get("sys_db_pool_size"),
            "db_engine_kwargs": {"pool_pre_ping": settings["pool_pre_ping"]},
        }
    )
    DBOS.launch()
    DBOS.register_queue(
        QUEUE,
        polling_interval_sec=settings["polling_interval_sec"],
        worker_concurrency=settings.get("worker_concurrency"),
        on_conflict="always_update",
    )


if __name__ == "__main__":
    launch(sys.argv[1], json.loads(sys.argv[2]))
    signal.pause()
