"""Which operations stay in float32 when a model runs in a 16-bit type."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.scheduler.plan.tasks import DType

VIEWS = ("reshape", "transpose", "broadcast_to", "slice")
_PRODUCTS = ("forward", "matmul")
_NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm")
_GROWING = ("power", "square", "exp", "sum", "prod")
"""Their results leave float16's range long before their operands do."""


class Precision:
    """float32 spreads from what needs it to what reads that, as far as the next product."""

    def __init__(self, float_type: DType) -> None:
        self.float_type = float_type
        self._constant: set[GraphTensor] = set()
        """What the device works out from constants that fit. Its readers may narrow it."""

    def is_float32(self, dtype: Any) -> bool:
        """Whether it is float32, or stands for that."""
        return dtype in (FLOAT32, self.float_type)

    def is_constant(self, value: Any) -> bool:
        return not isinstance(value, GraphTensor) or value in self._constant

    def operand_types(self, method: str, operands: Sequence[Any]) -> list[DType]:
        """What each is to be, if it is float32 or stands for that."""
        if method in _NORMS:
            return [self._working_type(method, operands[:1]), *[FLOAT32] * len(operands[1:])]
        return [self._working_type(method, operands)] * len(operands)

    def note(self, result: GraphTensor, operands: Sequence[Any]) -> None:
        if self.float_type != FLOAT32 and all(
            self.is_constant(value) and not self.needs_float32(value) for value in operands
        ):
            self._constant.add(result)

    def needs_float32(self, value: Any) -> bool:
        """Such as a count of pixels, a mask's -3e38, an epsilon, and what is made from those."""
        if self.float_type == FLOAT32 or getattr(value, "dtype", None) != FLOAT32:
            return False
        if isinstance(value, GraphTensor):
            return value not in self._constant
        limits = ml_dtypes.finfo(self.float_type)  # type: ignore[no-untyped-call]
        cells = np.abs(distinct_cells(value))
        largest = float(cells.max(initial=0, where=np.isfinite(cells)))
        return largest > 0 and not float(limits.smallest_normal) <= largest <= float(limits.max)

    def _working_type(self, method: str, operands: Sequence[Any]) -> DType:
        moves_weights = method in VIEWS and isinstance(operands[0], np.ndarray)
        if method in _GROWING or (all(map(self.is_constant, operands)) and not moves_weights):
            return FLOAT32
        is_wide = method not in _PRODUCTS and any(map(self.needs_float32, operands))
        return FLOAT32 if is_wide else self.float_type


def distinct_cells(array: Any) -> Any:
    """Without the repeats of a broadcast."""
    return np.asarray(array[*(slice(None if step else 1) for step in array.strides)])
