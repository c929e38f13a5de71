"""How large constants will be, worked out on the host. It decides folds, and gives no results."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphconv.graph.operations.operation import Operation
from graphconv.graph.snapshots import Snapshot, largest_magnitude
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression, evaluate

Array: TypeAlias = NDArray[Any]

_MOST_CELLS = 1 << 22
_DEEPEST = 16
"""Operations between a value and what is known already."""
_LEAST_PEAK = 4
"""Times the least normal number. Below it, subnormal weights cost more than the result's ulp."""


class Magnitudes:
    def __init__(
        self,
        constants: Mapping[GraphTensor, Snapshot],
        writer: Callable[[GraphTensor], Operation | None],
    ) -> None:
        self._constants, self._writer = constants, writer
        self._known: dict[GraphTensor, Array | None] = {}
        self.peaks: dict[GraphTensor, Array] = {}
        """By the result of a product that has taken scales: its weights' bound in each channel."""

    def is_finite(self, value: GraphTensor) -> bool:
        """False also if that cannot be told."""
        cells = self._cells(value)
        return cells is not None and bool(np.isfinite(largest_magnitude(cells)))

    def scaled_peaks(
        self,
        result: GraphTensor,
        weights: GraphTensor,
        scale: Expression,
        operands: list[GraphTensor],
    ) -> Array | None:
        """Those of `weights` times `scale`, unless their type might not hold them.

        `scale` reads `operands` from 1 on. A trained norm, whose scale has more bits than the
        weights, switches some channels off. So its typical channel speaks for all.
        """
        arrays = [cells for value in operands if (cells := self._cells(value)) is not None]
        if len(arrays) < len(operands):
            return None
        limits = ml_dtypes.finfo(weights.dtype)  # type: ignore[no-untyped-call]
        before = self.peaks[result] if result in self.peaks else self._peak(weights)
        with np.errstate(all="ignore"):
            factors = np.abs(evaluate(scale, [np.empty(0), *arrays]).astype(np.float64))
            peaks = np.atleast_1d(before * factors)
            is_lost = (factors < 1) & (before > 0) & (factors > 0)
            is_lost = is_lost & (peaks < _LEAST_PEAK * float(limits.smallest_normal))
        bearable = 0 if scale.dtype == weights.dtype else is_lost.size // 2
        return peaks if peaks.max() <= float(limits.max) and is_lost.sum() <= bearable else None

    def _peak(self, value: GraphTensor) -> float:
        """NaN if it cannot be told."""
        while (writer := self._writer(value)) and writer.is_alias:
            value = writer.inputs[0]
        if snapshot := self._constants.get(value):
            return snapshot.largest_magnitude(value.dtype)
        cells = self._cells(value)
        return np.nan if cells is None else largest_magnitude(cells)

    def _cells(self, value: GraphTensor, depth: int = 0) -> Array | None:
        if snapshot := self._constants.get(value):
            return np.frombuffer(snapshot.data, value.dtype).reshape(value.shape)
        if value not in self._known:
            writer, self._known[value] = self._writer(value), None
            if writer and depth < _DEEPEST and 0 < value.size <= _MOST_CELLS:
                found = (self._cells(operand, depth + 1) for operand in writer.inputs)
                arrays = [cells for cells in found if cells is not None]
                if len(arrays) == len(writer.inputs):
                    self._known[value] = writer.evaluated(arrays)
        return self._known[value]
