"""How far a result is from the reference, and how far it may be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from graphconv.scheduler.plan.tasks import DType

_EXACT = 1e-12
"""One int32 cell that is off by one already exceeds `WORST_CELL_FACTOR` times this."""

LIMITS = {
    FLOAT64: 1e-14,
    FLOAT32: 1e-6,
    FLOAT16: 1e-3,
    BFLOAT16: 8e-3,
    INT8: _EXACT,
    INT32: _EXACT,
}
TF32_LIMIT = 1e-3
WORST_CELL_FACTOR = 16
"""A mean hides a few wrong cells, so each cell is held to this many times the limit."""

_CHUNK_ELEMENTS = 2**18


@dataclass(frozen=True)
class Deviation:
    """Errors as fractions of the largest magnitude in either tensor."""

    rms: float
    worst: float
    worst_index: tuple[int, ...]

    def within(self, limit: float) -> bool:
        return self.rms <= limit and self.worst <= WORST_CELL_FACTOR * limit


def error_limit(dtype: DType, *, tf32: bool = False, solver_bound: float = 0.0) -> float:
    """The largest acceptable `Deviation.rms`. Winograd solvers state a bound of their own."""
    return max(LIMITS[dtype], TF32_LIMIT if tf32 and dtype == FLOAT32 else 0.0, solver_bound)


def deviation(result: NDArray[Any], expected: NDArray[Any]) -> Deviation:
    """A NaN or an infinity in `result` is infinitely wrong, unless `expected` rounds to it."""
    if result.shape != expected.shape:
        raise ValueError(f"cannot compare shapes {result.shape} and {expected.shape}")
    if result.size == 0:
        return Deviation(0.0, 0.0, ())
    flat_result, flat_expected = result.reshape(-1), expected.reshape(-1)
    norm = worst = magnitude = 0.0
    worst_at = 0
    for start in range(0, result.size, _CHUNK_ELEMENTS):
        chunk = slice(start, start + _CHUNK_ELEMENTS)
        errors, largest = _errors(flat_result[chunk], flat_expected[chunk])
        magnitude = max(magnitude, largest)
        at = int(errors.argmax())
        peak = float(errors[at])
        if peak > worst:
            worst, worst_at = peak, start + at
        if 0 < peak < math.inf:
            errors /= peak  # so that squares of float64 errors neither overflow nor vanish
            norm = math.hypot(norm, peak * math.sqrt(np.square(errors, out=errors).sum()))
    index = tuple(int(at) for at in np.unravel_index(worst_at, result.shape))
    if worst in (0, math.inf):
        return Deviation(worst, worst, index)
    return Deviation(norm / math.sqrt(result.size) / magnitude, worst / magnitude, index)


def _errors(result: NDArray[Any], expected: NDArray[Any]) -> tuple[NDArray[np.float64], float]:
    """Each cell's absolute error, and the largest finite magnitude."""
    got, wanted = result.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(got - wanted)
        odd = ~np.isfinite(errors)
        if odd.any():
            rounded = wanted[odd].astype(result.dtype).astype(np.float64)
            same = (got[odd] == rounded) | (np.isnan(got[odd]) & np.isnan(rounded))
            errors[odd] = np.where(same, 0.0, math.inf)
            got[odd] = wanted[odd] = 0.0
    return errors, float(max(got.max(), -got.min(), wanted.max(), -wanted.min()))
