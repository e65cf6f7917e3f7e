"""The logger behind `ctx.logger`."""

import logging
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from django_durable.engine.passes import Pass


class ReplayAwareLogger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """A logger that is silent during replay, so that each line is written once."""

    def __init__(self, current: Pass, outside_loop: Callable[[Callable[[], None]], None] = operator.call) -> None:
        """In an async workflow, `outside_loop` runs the handlers, since Django refuses queries in an event loop."""
        super().__init__(logging.getLogger("django_durable.workflow"))
        self._pass = current
        self._outside_loop = outside_loop

    def isEnabledFor(self, level: int) -> bool:
        return not self._pass.is_replaying and super().isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        extra = {"run_id": self._pass.run.run_id, **(kwargs.pop("extra", None) or {})}
        # Make the log record name the workflow's line, by skipping the frames of this method and `outside_loop`.
        own_frames = 1 if self._outside_loop is operator.call else 2
        stacklevel = kwargs.pop("stacklevel", 1) + own_frames
        self._outside_loop(partial(self.logger.log, level, msg, *args, extra=extra, stacklevel=stacklevel, **kwargs))
