"""What streams cost: a crowd of readers to a web server, and a talkative step to other runs."""

import asyncio
import json
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

from django.db import connection
from django.test import override_settings

import django_durable
from benchmarks.checks import PATIENCE, expect
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads import latency

LIVE = "benchmarks.project.live_settings"
READERS, RUNS = 500, 25
# Of each run that is read: how many chunks, and how many a second.
PLAN = 20, 4
FAST, FAST_SECONDS = 1000, 3
STEPS = 200


async def read(port: int, path: str, joined: list[str]) -> list[float]:
    """For each chunk, the milliseconds from its emit until it was here."""
    incoming, outgoing = await asyncio.open_connection("127.0.0.1", port)
    outgoing.write(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n".encode())
    expect((await incoming.readline()).split()[1], b"200", "a reader's status")
    joined.append(path)
    delays = [
        1000 * (time.time() - json.loads(line[6:])["data"])
        async for line in incoming
        if line.startswith(b'data: {"id"')
    ]
    outgoing.close()
    return delays


async def read_all(port: int, paths: list[str], joined: list[str]) -> list[list[float]]:
    async with asyncio.timeout(PATIENCE):
        return await asyncio.gather(*(read(port, path, joined) for path in paths))


def servers_connections() -> int:
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'web'")
        return cursor.fetchone()[0]


def readers(system: Durable) -> Figures:
    count = system.sized(READERS, least=10)
    runs = [django_durable.start("streamer", PLAN) for _ in range(system.sized(RUNS))]
    with override_settings(ROOT_URLCONF="benchmarks.project.live_urls"):
        paths = [runs[each % len(runs)].live_url for each in range(count)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Process(
        "uvicorn", "--factory", "django.core.asgi:get_asgi_application", f"--port={port}", "--no-access-log"
    )
    joined, connections = list[str](), [0]

    def count_until(condition: Callable[[], bool], what: str) -> None:
        def look() -> bool:
            connections.append(servers_connections())
            return condition()

        server.wait_until(look, what, every=0.02)

    with ExitStack() as stack:
        with patch.dict(os.environ, DJANGO_SETTINGS_MODULE=LIVE, PGAPPNAME="web"):
            stack.enter_context(server)
        count_until(lambda: "running on" in server.output(), "the server to start")
        reading = stack.enter_context(ThreadPoolExecutor(1)).submit(asyncio.run, read_all(port, paths, joined))
        count_until(lambda: len(joined) == count or reading.done(), "the readers to join")
        with system.worker("throughput"):
            count_until(lambda: bool(django_durable.read_stream(runs[-1].id)), "the last run to emit")
            threads = server.threads()
            count_until(reading.done, "the streams to end")
    expect([len(each) for each in reading.result()], [PLAN[0]] * count, "chunks read")
    delays = [delay for each in reading.result() for delay in each]
    return {"connections": max(connections), "threads": threads, **latency.percentiles(delays)}


def steps_in_a_row(system: Durable, worker: Process) -> float:
    """The mean milliseconds from one step of a run to its next, which is the time of a checkpoint."""
    count, seen = system.sized(STEPS, least=50), len(worker.probe.marks(Kind.STEP))
    run_id = system.start("listen_after_steps", count)
    marks = worker.wait_for_marks(Kind.STEP, seen + count, every=0.05)[seen:]
    django_durable.cancel(run_id)
    return 1000 * (marks[-1].time - marks[0].time) / (count - 1)


def beside(system: Durable, worker: Process, run_id: str) -> float:
    worker.wait_until(lambda: system.runs(pk=run_id).exclude(status="pending").exists(), "its claim", every=0.01)
    times = [steps_in_a_row(system, worker)]
    while not system.completed([run_id]):
        times.append(steps_in_a_row(system, worker))
    # The last of them outlasted that run.
    return statistics.mean(times[:-1] or times)


def chatter(system: Durable) -> Figures:
    """The baseline has a long step in flight too, since a worker waits a moment for passes to share a commit."""
    with system.worker("throughput") as worker:
        system.warm_up(worker)
        before = beside(system, worker, system.start("silent", FAST_SECONDS))
        run_id = django_durable.start("streamer", (FAST * FAST_SECONDS, FAST)).id
        during = beside(system, worker, run_id)
        after = beside(system, worker, system.start("silent", FAST_SECONDS))
    moments = [each.data for each in django_durable.read_stream(run_id)]
    expect((len(moments), moments), (FAST * FAST_SECONDS, sorted(moments)), "chunks stored")
    rate = (len(moments) - 1) / (moments[-1] - moments[0])
    return {"step_ms": during, "quiet_step_ms": (before + after) / 2, "chunks_per_s": rate}
