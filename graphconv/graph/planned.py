"""What a plan says of its convolutions and matrix products."""

from dataclasses import dataclass, field

from graphconv.problem.problem import Problem
from graphconv.selection.solution import Solution, SolverChoice
from graphconv.selection.tables import SOLUTION_COLUMNS, Rows, html_table, solution_row, text_table


@dataclass(frozen=True)
class PlannedOperation:
    """An entry of `plan.operations`."""

    name: str
    problem: Problem
    """As it runs: in the layouts that the plan chose, with what was folded into it."""
    measured: bool
    """Whether its solution is the winner of a `find`, and not the best estimate."""
    allow: frozenset[str] = field(repr=False)
    solution: Solution
    named_solver: SolverChoice = field(default=None, repr=False)
    """The one that it had to take."""
    workspace_limit: int | None = field(default=None, repr=False)
    """For its own temporaries."""
    constant_filter: bool = field(default=False, repr=False)

    @property
    def solver(self) -> str:
        return self.solution.solver


class PlannedOperations(list[PlannedOperation]):
    """A list, in running order."""

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _rows(self) -> Rows:
        def row(each: PlannedOperation) -> tuple[str, ...]:
            name, problem = each.name, each.problem
            shapes = f"{problem.direction} {problem.input_shape} * {problem.weight_shape}"
            return name if name.isprintable() else ascii(name), shapes, *solution_row(each.solution)

        return [("name", "problem", *SOLUTION_COLUMNS), *map(row, self)]
