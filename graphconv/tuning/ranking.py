"""Shows how the solvers rank for a problem, without compiling or running any."""

from typing import Any, Unpack

from graphconv.api.current import current_runtime
from graphconv.api.planning import RankingOptions, check_problem, selection_of
from graphconv.kernels.common.target import Target
from graphconv.problem.keywords import check_keywords
from graphconv.problem.problem import Problem
from graphconv.scheduler.threads.waiting import run_blocking
from graphconv.selection.solution import Solution


def solutions(problem: Problem, **options: Unpack[RankingOptions]) -> list[Solution]:
    """The solutions that apply to `problem`, best first."""
    from graphconv.selection.choose import rank_solutions  # slow to import

    return rank_solutions(problem, _target("solutions", problem, options), **selection_of(options))


def explain(problem: Problem, **options: Unpack[RankingOptions]) -> str:
    """A line for every solver: its rank for `problem`, or why it does not apply."""
    from graphconv.selection.choose import explain_problem  # slow to import

    return explain_problem(problem, _target("explain", problem, options), **selection_of(options))


def _target(function: str, problem: Problem, options: Any) -> Target:
    check_keywords(function, options, RankingOptions.__optional_keys__)
    check_problem(problem)
    return run_blocking(current_runtime(options.get("runtime"))._ready()).target
