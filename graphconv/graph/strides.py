"""How a value lies in memory. Its shape never changes with its layout: only its strides do."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import TypeAlias, TypeVar

from graphconv.kernels.common.strided import Strided
from graphconv.problem.options import Shape

T = TypeVar("T")

Order: TypeAlias = tuple[int, ...]
"""The axes from the outermost in memory to the innermost."""
Strides: TypeAlias = tuple[int, ...]

_remembered = lru_cache(maxsize=1024)
"""Networks repeat their shapes."""


def natural(rank: int) -> Order:
    """The order of a C-contiguous array."""
    return tuple(range(rank))


def permuted(values: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[axis] for axis in axes)


def inverse(axes: Sequence[int]) -> Order:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@_remembered
def strides_in(shape: Shape, order: Order) -> Strides:
    """With no gaps."""
    strides, span = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], span = span, span * max(shape[axis], 1)
    return tuple(strides)


@_remembered
def order_of(strides: Strides) -> Order:
    """An axis that repeats keeps its natural place."""
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -abs(strides[a])))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def agree(shape: Shape, one: Strides, other: Strides) -> bool:
    """Whether both lead to the same cells."""
    return one == other or all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))


def follows(shape: Shape, strides: Strides, order: Order) -> bool:
    """Whether the axes lie in `order` and the innermost is contiguous. There may be gaps."""
    steps = [strides[axis] for axis in order if shape[axis] > 1]
    return not steps or (steps[-1] == 1 and all(map(int.__gt__, steps, steps[1:])))


def is_whole(view: Strided, shape: Shape, order: Order) -> bool:
    """Whether `view` is all of its tensor, in `order`."""
    cells = 1
    for axis in reversed(order):
        if shape[axis] > 1 and view.strides[axis] != cells:
            return False
        cells *= shape[axis]
    return view.offset == 0 and cells == view.tensor.size


def broadcast_strides(shape: Shape, strides: Strides, rank: int) -> Strides:
    """By `rank` indices, repeated along the axes that `shape` lacks or has one cell on."""
    own = (stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (*(0,) * (rank - len(shape)), *own)


@_remembered
def reshaped(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides of the same cells under `new_shape`, unless it merges axes that lie apart."""
    if shape == new_shape:
        return strides
    if 0 in shape:
        return strides_in(new_shape, natural(len(new_shape)))
    runs: list[tuple[int, int]] = []  # (cells, stride), innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size > 1:
            runs.append((size, stride))
    result, left, stride, following = [], 1, 1, iter(runs)
    for size in reversed(new_shape):
        if left == 1 < size:
            left, stride = next(following)
        if left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


def refined(shape: Shape, other: Shape) -> list[Shape] | None:
    """Each axis of `shape`, split where those of `other` end. None if one ends mid-row."""
    ends = {*accumulate(other, mul)}
    splits = []
    for start, end in pairwise(accumulate(shape, mul, initial=1)):
        bounds = [start, *sorted(at for at in ends if start < at < end), end]
        if any(later % earlier for earlier, later in pairwise(bounds)):
            return None
        splits.append(tuple(later // earlier for earlier, later in pairwise(bounds)))
    return splits
