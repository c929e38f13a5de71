"""The plan of a model that gathers by indices which only a call brings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.api.graphs.plans import GraphPlan
from graphconv.api.plans import Plan
from graphconv.errors import ProblemError
from graphconv.onnx.builder import IndexCheck, check_index

FARTHEST_INDICES = "(farthest indices)"
"""The output that has a cell for each check. Callers do not see it."""


class CheckedPlan(GraphPlan):
    """The kernels give 0 for an index out of range, and this raises in place of returning that."""

    def __init__(self, plan: Plan, checks: Sequence[IndexCheck]) -> None:
        super().__init__(plan._state, plan._data, plan._executable)
        self._checks = [(check.node, check.length) for check in checks]

    async def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        outs = self._given_outs(out) | {FARTHEST_INDICES: np.empty(len(self._checks), np.int64)}
        results = await super().__call__(*operands, out=outs, **named)
        for (node, length), index in zip(self._checks, results.pop(FARTHEST_INDICES), strict=True):
            try:
                check_index(int(index), length)
            except ProblemError as error:
                raise ProblemError(f"in node {node!r}, {error}") from None
        return results
