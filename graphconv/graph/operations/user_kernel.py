"""A kernel that the user wrote."""

from dataclasses import dataclass

import numpy as np

from graphconv.graph.operations.operation import Computation, Site
from graphconv.kernels.common.strided import Strided, memory_time_s
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import Argument, Node, Program, TaskGraph, read, write

_ASSUMED_S = 100e-6
"""Its time is unknown. This much lets independent ones take different queues."""


@dataclass(frozen=True, eq=False)
class UserKernel(Computation):
    program: Program
    function: str
    global_size: Shape
    local_size: Shape | None
    scalars: tuple[np.generic, ...]

    is_pure = False

    @property
    def label(self) -> str:
        return self.function

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        moved = sum(value.nbytes for value in self.inputs + self.outputs)
        time_s = max(memory_time_s(moved, site.target), _ASSUMED_S)
        arguments: tuple[Argument, ...] = (
            *(read(view.tensor) for view in inputs),
            *(write(view.tensor) for view in outputs),
            *self.scalars,
        )
        launch = (self.function, arguments, self.global_size, self.local_size, time_s)
        tasks.add(Node("", "kernel", self.program, *launch))
