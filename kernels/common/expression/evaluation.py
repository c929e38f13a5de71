"""What an expression means, in NumPy: for folding constants, and as the kernels' reference."""

from collections.abc import Sequence

import numpy as np

from graphconv.kernels.common.dtypes import BOOL, is_float
from graphconv.kernels.common.expression.operations import OPERATIONS, Array
from graphconv.kernels.common.expression.tree import CAST, Expression, Number, Operand, terms
from graphconv.scheduler.plan.tasks import DType


def evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    """Each operation runs alone, in float64 for floats, and is rounded to its type."""
    values: dict[Expression, Array] = {}
    with np.errstate(all="ignore"):
        for term in terms(expression):
            if isinstance(term, Operand):
                value = operands[term.index]
            elif isinstance(term, Number):
                value = np.array(term.value, term.dtype)
            else:
                arguments = [_widened(values[argument]) for argument in term.arguments]
                if term.operation == CAST:
                    value = _converted(arguments[0], term.dtype)
                else:
                    value = OPERATIONS[term.operation].meaning(*arguments)
            values[term] = np.asarray(value).astype(term.dtype, copy=False)
    return values[expression]


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if is_float(array.dtype) else array


def _converted(array: Array, dtype: DType) -> Array:
    """NumPy leaves floats that an integer cannot hold to the processor; the kernels saturate."""
    if not is_float(array.dtype) or is_float(dtype) or dtype == BOOL:
        return array
    limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    inside = np.clip(np.nan_to_num(array), limits.min, np.nextafter(limits.max + 1.0, 0))
    return np.where(array >= limits.max, limits.max, inside.astype(limits.dtype))
