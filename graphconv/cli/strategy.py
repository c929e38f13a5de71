"""How a driver line wants its solver chosen: -S, -s, -M, --allow and --workspace-limit."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from graphconv.errors import SolverError
from graphconv.problem.arguments import quoted
from graphconv.problem.flags import Settings
from graphconv.problem.options import OptIn
from graphconv.selection.request import solver_named
from graphconv.solvers.registry import lookup

FIRST_OWN_NUMBER = 1000
_MIOPEN_NAME = re.compile(r"(Conv|Gemm)[A-Z0-9][\w<>,.-]*|fft")


@dataclass(frozen=True)
class Strategy:
    measures: bool
    """Whether to find the fastest solver, and not trust the estimate."""
    solver: str | None
    allow: tuple[OptIn, ...]


def strategy_of(settings: Settings, warn: Callable[[str], None]) -> Strategy:
    usual: tuple[OptIn, ...] = ("winograd", "tf32") if settings.math_type == 0 else ("winograd",)
    allow = usual if settings.allow is None else settings.allow
    if settings.math_type == 0 and "tf32" not in allow:
        warn("-M 0 has no effect, since --allow leaves out tf32")
    text = settings.solution
    number = int(text) if re.fullmatch(r"[+-]?[0-9]{1,19}", text) else None
    if number is not None and number <= 0:
        return Strategy(number < 0, None, allow)
    is_miopens = _MIOPEN_NAME.fullmatch(text) if number is None else number < FIRST_OWN_NUMBER
    if is_miopens and lookup(text) is None:
        warn(
            f"-S {quoted(text)} is a MIOpen solver that has no counterpart here, so it acts as -S 0"
        )
        return Strategy(False, None, allow)
    try:
        return Strategy(False, solver_named(text if number is None else number).name, allow)
    except SolverError as error:
        raise SolverError(f"-S/--solution: {error}") from None
