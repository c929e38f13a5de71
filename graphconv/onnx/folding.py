"""The Graph's cheap operations in NumPy, for the arithmetic on shapes that planning folds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphconv.kernels.common.dtypes import BOOL, is_float
from graphconv.kernels.common.expression import OPERATIONS, Operand, apply, cast, evaluate
from graphconv.onnx.network import Array

MOST_CELLS = 1 << 16
"""Of an operand or a result. Larger constants are worked out once on the device."""

_TWINS: dict[str, Callable[..., Any]] = {
    "reshape": np.reshape,
    "transpose": np.transpose,
    "broadcast_to": np.broadcast_to,
    "slice": lambda x, index: x[index],
    "concat": np.concatenate,
    "take": np.take,
    "take_along_axis": np.take_along_axis,
    "pad": lambda x, widths, mode="constant", value=0: np.pad(
        x, widths, mode, **({"constant_values": value} if mode == "constant" else {})
    ),
    "cast": lambda x, dtype: evaluate(cast(Operand(0, x.dtype), dtype), [x]),
    **{name: getattr(np, name) for name in ("sum", "prod", "max", "min", "argmax", "argmin")},
}
_RESULT_CELLS: dict[str, Callable[..., float]] = {
    "concat": lambda pieces, axis: sum(piece.size for piece in pieces),
    "take": lambda x, indices, axis: x.size / max(x.shape[axis], 1) * indices.size,
    "take_along_axis": lambda x, indices, axis: _broadcast_cells(
        [(*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape]
    ),
    "pad": lambda x, widths, *_, **__: math.prod(
        size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)
    ),
}
"""For those whose result can take more memory than an operand."""


def folded(
    method: str, operands: Sequence[Array], arguments: Sequence[Any], options: dict[str, Any]
) -> Array | None:
    """`operands` are the arrays among `arguments`. None leaves the work to the graph."""
    if any(operand.size > MOST_CELLS for operand in operands):
        return None
    if method in OPERATIONS:
        is_small = _broadcast_cells([operand.shape for operand in operands]) <= MOST_CELLS
        return _mapped(method, arguments) if is_small else None
    cells = _RESULT_CELLS[method](*arguments, **options) if method in _RESULT_CELLS else 0
    if method not in _TWINS or cells > MOST_CELLS:
        return None
    return np.asarray(_TWINS[method](*arguments, **options))


def _broadcast_cells(shapes: Sequence[Sequence[int]]) -> int:
    return math.prod(np.broadcast_shapes(*shapes))


def _mapped(operation: str, arguments: Sequence[Any]) -> Array:
    conditions = OPERATIONS[operation].conditions
    types = [value.dtype for value in arguments[conditions:] if isinstance(value, np.ndarray)]
    dtype = max(types, key=lambda dtype: dtype.itemsize)
    # Floats can differ where a model runs in a narrower type than its constants have.
    if len(set(types)) > 1 and not all(map(is_float, types)):
        raise ValueError(f"its operands are {' and '.join(map(str, types))}, not of one type")
    arrays = [np.asarray(v, BOOL if i < conditions else dtype) for i, v in enumerate(arguments)]
    return evaluate(apply(operation, *(Operand(i, a.dtype) for i, a in enumerate(arrays))), arrays)
