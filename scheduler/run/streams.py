"""Blocks inside which calls on device arrays return once they are enqueued."""

from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Self

from graphconv.errors import ProblemError
from graphconv.scheduler.device.forks import is_forked
from graphconv.scheduler.threads.waiting import run_blocking

if TYPE_CHECKING:
    from graphconv.scheduler.run.run import Run

entered: ContextVar[tuple["Stream", ...]] = ContextVar("graphconv_streams", default=())
"""The blocks that this task is in, or was started in. Some may have ended."""


class Stream:
    """What `graphconv.stream()` returns, for `async with` or `with`."""

    def __init__(self) -> None:
        self.is_open = False
        self.runs: dict[Run, None] = {}
        """Those that have not ended."""
        self.errors: list[BaseException] = []
        self.next_turn = 0.0

    def __enter__(self) -> Self:
        if self.is_open:
            raise ProblemError(
                "this stream is already open; call graphconv.stream() for each block"
            )
        self.errors = []
        entered.set((*(outer for outer in entered.get() if outer.is_open), self))
        self.is_open = True
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.is_open = False
        run_blocking(self.__aexit__(kind, error, None))

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.is_open = False
        entered.set(tuple(outer for outer in entered.get() if outer.is_open))
        if is_forked():
            return
        runs = list(self.runs)
        try:
            if error is None or isinstance(error, Exception):  # and so not a cancellation
                for run in reversed(runs):
                    await run.engine.monitor.wait_for(run)
        finally:
            for run in runs:
                if not run.is_done:
                    run.engine.monitor.watch(run)
        if self.errors and error is None:
            raise self.errors[0]


def stream() -> Stream:
    """A block inside which calls on device arrays return as soon as they are enqueued.

    Leaving it waits for them, and raises the first device error.
    """
    return Stream()
