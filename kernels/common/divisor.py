"""The host's half of divisor.cl, and the rounding that launch sizes need."""

from typing import NamedTuple

import numpy as np

DIVISOR = np.dtype([("value", "i4"), ("multiplier", "u4"), ("shift", "u4")], align=True)


class Divisor(NamedTuple):
    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    """Zero counts as one, since an empty range is never divided."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    # The true multiplier has 33 bits; the kernel adds the numerator for the top one.
    return Divisor(value, (1 << 32 + shift) // value + 1 - (1 << 32), shift)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
