"""What a plain workflow and an async one do for each node of a tree."""

import asyncio
from functools import partial
from typing import Any

from django.conf import settings

from chaos import ledger, trees
from chaos.project import steps
from chaos.trees import Node
from django_durable import SignalTimeoutError


class Planned(Exception):
    """Carries the outputs of the branch that it ends."""


class Walk:
    """One pass over the tree."""

    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx
        self.id = ledger.new_id()
        self._pass = getattr(ctx, "_ctx", ctx)._pass
        # No clock could tell a pass that a rewind has overtaken from one that follows it.
        self.generation = self._pass.run.generation
        # Every branch appends to it.
        self.returned: list[list[Any]] = []
        self.child: dict[str, Any] = {}

    def call(self, node: Node) -> Any:
        """In an async workflow, the result is still to be awaited."""
        ctx, path, size = self.ctx, node["path"], node["size"]
        match kind := node["kind"]:
            case "step" | "awaited":
                return ctx.step(steps.plain if kind == "step" else steps.awaited, path, size / 2000)
            case "flaky" | "atomic" | "write":
                return ctx.step(getattr(steps, kind), path)
            case "slow" | "querying" | "timed" | "overrunning":
                return ctx.step(steps.awaited if kind == "slow" else getattr(steps, kind), path, (200 + size) / 1000)
            case "sleep":
                return ctx.sleep(size)
            case "wait" | "bounded":
                timeout = f"{size}ms" if kind == "bounded" else None
                return ctx.wait_for_signal(ctx.run_id + node["lane"], timeout=timeout)
            case "child":
                return ctx.start_child("leaf", size)
            case "join":
                return self.child[node["lane"]].wait()
            case _:
                return ctx.map("leaf", trees.map_inputs(size), concurrency=2)

    def saw(self, node: Node, value: Any) -> Any:
        if node["kind"] == "atomic":
            self.ctx.compensate(steps.undo, value)
        elif node["kind"] == "child":
            self.child[node["lane"]], value = value, None
        self.returned.append(outcome := [node["path"], value])
        # A pass has a new lease each time that it is resumed from the cache.
        facts = {"walk": self.id, "generation": self.generation, "lease": self._pass.claim.lease.token}
        ledger.note(settings.FOLDER, "saw", run=self.ctx.run_id, outcome=outcome, **facts)
        return value

    def bodies(self, node: Node) -> list[Any]:
        raises = node.get("raises")
        return [partial(self.branch, each, raises and not index) for index, each in enumerate(node["branches"])]

    def branch(self, nodes: list[Node], raises: bool = False) -> Any:
        raise NotImplementedError


class PlainWalk(Walk):
    def branch(self, nodes: list[Node], raises: bool = False) -> list[Any]:
        outputs = [self._perform(node) for node in nodes]
        if raises:
            raise Planned(outputs)
        return outputs

    def _perform(self, node: Node) -> Any:
        try:
            match node["kind"]:
                case "series":
                    return [body() for body in self.bodies(node)]
                case "parallel":
                    return self.ctx.parallel(self.bodies(node), concurrency=node["width"])
                case "race":
                    return list(self.ctx.race(dict(enumerate(self.bodies(node)))))
                case _:
                    return self.saw(node, self.call(node))
        except SignalTimeoutError:
            return self.saw(node, None)
        except Planned as error:
            return [0, *error.args]


class AsyncWalk(Walk):
    async def branch(self, nodes: list[Node], raises: bool = False) -> list[Any]:
        outputs = [await self._perform(node) for node in nodes]
        if raises:
            raise Planned(outputs)
        return outputs

    async def _perform(self, node: Node) -> Any:
        try:
            match node["kind"]:
                case "series":
                    return [await body() for body in self.bodies(node)]
                case "parallel":
                    return await self.ctx.parallel(self.bodies(node), concurrency=node["width"])
                case "race":
                    return list(await self.ctx.race(dict(enumerate(self.bodies(node)))))
                case "gather":
                    return await asyncio.gather(*(body() for body in self.bodies(node)))
                case "taskgroup":
                    return await self._task_group(node)
                case "timeout":
                    return await self._timeout(node)
                case _:
                    return self.saw(node, await self.call(node))
        except SignalTimeoutError:
            return self.saw(node, None)
        except Planned as error:
            return [0, *error.args]

    async def _task_group(self, node: Node) -> list[Any]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(body()) for body in self.bodies(node)]
        except ExceptionGroup as errors:
            # Python 3.11's group leaves its own cancel on the task, and before 3.11.3 that breaks a later timeout.
            if (task := asyncio.current_task()) and task.cancelling():
                task.uncancel()
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _timeout(self, node: Node) -> list[Any]:
        (timer,), body = node["branches"]
        try:
            async with asyncio.timeout(timer["size"] / 1000):
                return [1, await self.branch(body)]
        except TimeoutError:
            return [0, [self.saw(timer, None)]]
