"""What a check works with: runtimes on the device, operands, and comparisons."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

import graphconv
from graphconv.api.plans import Plan, PlanData
from graphconv.cli.data import Array
from graphconv.kernels.common.target import Target
from graphconv.problem.accuracy import deviation
from graphconv.scheduler.plan.tasks import TaskGraph


class WrongResultError(Exception):
    """The device computed something other than NumPy did."""


@dataclass(frozen=True)
class Timing:
    solver: str
    time_ms: float
    gflops: float


Check: TypeAlias = Callable[["Bench"], Coroutine[Any, Any, Timing | None]]


class Bench:
    """`note_kernels` hears of each plan's kernels before they run, since they may crash."""

    def __init__(
        self, device: str | None, backend: str | None, note_kernels: Callable[[list[str]], None]
    ) -> None:
        self._note_kernels = note_kernels
        self._backend = backend
        self._main = graphconv.Runtime(device, backend=backend)
        self._others: dict[tuple[str | None, int | None], graphconv.Runtime] = {}
        self.restart_numbers()

    @property
    def target(self) -> Target:
        return self._main._target

    @property
    def is_simulated(self) -> bool:
        return self._main._opened().engine.driver.simulated

    def runtime(self, backend: str | None = None, queues: int | None = None) -> graphconv.Runtime:
        key = (backend or self._backend, queues)
        if key == (self._backend, None):
            return self._main
        if key not in self._others:
            self._others[key] = graphconv.Runtime(self._main.context, queues, backend=key[0])
        return self._others[key]

    def restart_numbers(self) -> None:
        """So that a check gets the same operands whichever checks came before."""
        self._random = np.random.default_rng(0)

    def integers(self, shape: tuple[int, ...], dtype: npt.DTypeLike = "float32") -> Array:
        """So small that sums of their products are exact in any order."""
        return self._random.integers(-3, 4, shape, np.int8).astype(dtype)

    async def plan(self, subject: graphconv.Problem | graphconv.Graph, **options: Any) -> Plan:
        options.setdefault("runtime", self._main)
        return self._noted(await graphconv.plan(subject, **options))

    def plan_tasks(self, tasks: TaskGraph, **operands: Array) -> Plan:
        """For kernels that no public operation reaches."""
        state = self._main._opened()
        signature = {name: (array.shape, array.dtype) for name, array in operands.items()}
        data = PlanData("self-test", tasks, signature)
        return self._noted(Plan(state, data, state.engine.compile(tasks)))

    def _noted(self, plan: Plan) -> Plan:
        self._note_kernels([node.kernel for node in plan._data.tasks.nodes.values()])
        return plan


def compare(name: str, result: Array, expected: npt.ArrayLike, limit: float = 0.0) -> None:
    """With no `limit`, every cell must be `expected` rounded once."""
    wanted = np.asarray(expected)
    wanted = wanted if limit else wanted.astype(result.dtype)
    found = deviation(result, wanted)
    if not found.within(limit):
        at = found.worst_index
        raise WrongResultError(
            f"{name}{list(at)} is {float(result[at]):.9g}, and should be {float(wanted[at]):.9g}"
        )
