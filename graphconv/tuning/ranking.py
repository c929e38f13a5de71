"""Shows how the solvers rank for a problem, without compiling or running any."""

from typing import Any, Unpack

from graphconv.api.current import current_runtime
from graphconv.api.planning import RankingOptions, check_problem, selection_of
from graphconv.kernels.common.target import Target
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.problem import Problem
from graphconv.scheduler.threads.waiting import run_blocking
from graphconv.selection.tables import Explanation, Solutions


@lists_options()
def solutions(problem: Problem, **options: Unpack[RankingOptions]) -> Solutions:
    """The solutions that apply to `problem`, best first."""
    from graphconv.selection.choose import rank_solutions  # slow to import

    target = _target("solutions", problem, options)
    return Solutions(rank_solutions(problem, target, **selection_of(options)))


@lists_options()
def explain(problem: Problem, **options: Unpack[RankingOptions]) -> Explanation:
    """A table of the solvers: each one's rank for `problem`, or why it does not apply."""
    from graphconv.selection.choose import explain_problem  # slow to import

    return explain_problem(problem, _target("explain", problem, options), **selection_of(options))


def _target(function: str, problem: Problem, options: Any) -> Target:
    check_keywords(function, options, RankingOptions.__optional_keys__)
    check_problem(problem)
    return run_blocking(current_runtime(options.get("runtime"))._ready()).target
