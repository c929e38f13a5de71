"""What a caller asks of the selection, checked: the options, and the environment's overrides."""

import difflib
import operator
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsIndex

from graphconv.errors import ProblemError, SolverError
from graphconv.kernels.common.dtypes import FLOAT64
from graphconv.kernels.common.target import Target
from graphconv.problem.options import OPT_INS, OptIn, one_of, shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType, Role, Tensor
from graphconv.selection.solution import Allow, Solution
from graphconv.solvers.convolution import Convolution, convolution_of
from graphconv.solvers.registry import SOLVERS, lookup
from graphconv.solvers.solver import Solver


@dataclass(frozen=True)
class Request:
    problem: Problem
    target: Target
    allow: frozenset[str]
    workspace_limit: int | None
    disabled: frozenset[str]
    constant_filter: bool = False
    """Whether the second operand is a graph's constant."""

    @property
    def room(self) -> int:
        """The most that the workspace may take. It is one allocation."""
        return workspace_room(self.workspace_limit, self.target)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        name, shape, dtype = self.problem.result
        operands = self.problem.operands.items()
        inputs = {name: Tensor(name, *kind, Role.INPUT) for name, kind in operands}
        return inputs | {name: Tensor(name, shape, dtype, Role.OUTPUT)}

    @cached_property
    def conv(self) -> Convolution:
        return convolution_of(self.problem, self.tensors)

    def refusal(self, solver: Solver, *, named: bool = False) -> str | None:
        """Why `solver` is not to be used, workspace apart. Naming it permits what it needs."""
        if solver.name in self.disabled:
            return "GRAPHCONV_DISABLE lists it"
        if self.conv.direction not in solver.directions:
            reason = f"it does only {' and '.join(solver.directions)}"
            if self.conv.direction != self.problem.direction:
                reason += f", and a transposed {self.problem.direction} is a {self.conv.direction}"
            return reason
        if refusal := solver.refusal(self.conv, self.target):
            return refusal
        if named:
            return None
        if solver.named_only:
            return "it runs only when named"
        missing = solver.needs - self.allow
        return f"it needs allow={min(missing)!r}" if missing else None

    def solvers(self) -> list[Solver]:
        """Those that may be chosen."""
        return [solver for solver in SOLVERS if self.refusal(solver) is None]


def make_request(
    problem: Problem,
    target: Target,
    allow: Allow,
    workspace_limit: Any,
    constant_filter: bool = False,
) -> Request:
    if not isinstance(problem, Problem):
        raise ProblemError(f"problem is {shown(problem)}; give a graphconv.Problem")
    check_dtype(problem.dtype, target)
    limit = checked_limit(workspace_limit)
    return Request(problem, target, checked_allow(allow), limit, _disabled(), constant_filter)


def check_dtype(dtype: DType, target: Target) -> None:
    if dtype == FLOAT64 and not target.device.has_float64:
        raise ProblemError(
            f"dtype is float64, which {target.device.name} does not have; "
            "cast with astype('float32'), or use another device"
        )


def checked_allow(allow: Any) -> frozenset[OptIn]:
    if allow is None:
        return frozenset()
    names = allow if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    return frozenset(one_of("an entry of allow", name, OPT_INS) for name in names)


def checked_limit(workspace_limit: Any) -> int | None:
    if workspace_limit is None:
        return None
    try:
        limit = -1 if isinstance(workspace_limit, bool) else operator.index(workspace_limit)
    except TypeError:
        limit = -1
    if limit < 0:
        raise ProblemError(
            f"workspace_limit is {shown(workspace_limit)}; "
            "give a whole number of bytes from 0, or None for no limit"
        )
    return limit


def workspace_room(workspace_limit: int | None, target: Target) -> int:
    largest = target.device.max_allocation_bytes
    return largest if workspace_limit is None else min(workspace_limit, largest)


def solver_named(key: object) -> Solver:
    """The solver of a name, a number, one of MIOpen's names or a `Solution`."""
    if isinstance(key, Solution):
        key = key.solver
    elif isinstance(key, SupportsIndex):
        with suppress(TypeError):  # every NumPy array has the method
            key = operator.index(key)
    if isinstance(key, str | int) and (solver := lookup(key)):
        return solver
    names = [solver.name for solver in SOLVERS]
    near = difflib.get_close_matches(key[:100].lower(), names, 1) if isinstance(key, str) else []
    hint = f"did you mean {near[0]!r}? " if near else ""
    raise SolverError(f"solver {shown(key)} is unknown; {hint}the solvers are {', '.join(names)}")


def _disabled() -> frozenset[str]:
    names = set()
    for key in os.environ.get("GRAPHCONV_DISABLE", "").replace(",", " ").split():
        if solver := lookup(key):
            names.add(solver.name)
        else:
            message = f"GRAPHCONV_DISABLE lists {shown(key)}, which is no solver; ignoring it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return frozenset(names)
