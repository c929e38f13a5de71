"""Checks the arguments of a graph's operations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.strides import with_rank
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BFLOAT16, KERNEL_NAMES, is_float
from graphconv.kernels.common.expression import Number
from graphconv.kernels.common.strided import MAX_DIMENSIONS
from graphconv.problem import options
from graphconv.problem.limits import MAX_ELEMENTS, MAX_EXTENT, check_limit
from graphconv.problem.options import Shape, is_sequence, shown
from graphconv.scheduler.plan.tasks import DType

MAX_AXES = MAX_DIMENSIONS - 1


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ProblemError(f"{name} is {shown(value)}; give a string that is not empty")
    return str(value)


def entries(name: str, value: Any, what: str) -> list[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ProblemError(f"{name} is {shown(value)}; give a list of {what}")
    return list(value)


def any_shape(name: str, value: Any) -> Shape:
    sizes = value if is_sequence(value) else [value]
    if len(sizes) > MAX_AXES:
        raise ProblemError(f"{name} is {shown(value)}; give at most {MAX_AXES} axes")
    return within_limits(name, [options.integer(name, size, 0, value) for size in sizes])


def within_limits(name: str, sizes: Sequence[int]) -> Shape:
    shape, remedy = tuple(sizes), "work on it in pieces"
    if (elements := math.prod(size or 1 for size in shape)) > MAX_EXTENT:
        check_limit(f"elements of {name} {shape}", elements, MAX_ELEMENTS, remedy)
        check_limit(f"cells on an axis of {name} {shape}", max(shape), MAX_EXTENT, remedy)
    return shape


def any_dtype(name: str, value: Any) -> DType:
    """Any kind of number, since a user's kernel may take it. In the host's byte order."""
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not (dtype.kind in "biufc" or dtype == BFLOAT16):
        found = shown(value) if dtype is None else dtype
        raise ProblemError(f"{name} is {found}; use a type of numbers, such as 'float32'")
    native: DType = dtype if dtype.isnative else dtype.newbyteorder("=")
    return native


def check_computable(operation: str, name: str, dtype: DType) -> None:
    if dtype not in KERNEL_NAMES:
        known = ", ".join(known.name for known in KERNEL_NAMES)
        raise ProblemError(
            f"{name} is {dtype}, which {operation} does not take; use one of {known}"
        )


def check_dtype(operation: str, name: str, tensor: GraphTensor, dtype: DType) -> None:
    if tensor.dtype != dtype:
        raise ProblemError(
            f"{name} of {operation} is {tensor.dtype}, but must be {dtype} to go with the rest; "
            f"cast it with graph.cast({name}, {dtype.name!r})"
        )


def check_shape(operation: str, name: str, tensor: GraphTensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise ProblemError(
            f"{name} of {operation} has shape {tensor.shape}, but the other shapes and the "
            f"options call for {shape}; check them and the layout"
        )


def check_float(operation: str, name: str, dtype: DType) -> None:
    if not is_float(dtype) or dtype not in KERNEL_NAMES:
        raise ProblemError(
            f"{name} is {dtype}, but {operation} takes floats; cast it with graph.cast"
        )


def broadcast_shape(operation: str, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    sizes = [set(axis) - {1} for axis in zip(*(with_rank(s, rank) for s in shapes), strict=True)]
    if any(len(found) > 1 for found in sizes):
        raise ProblemError(
            f"{operation} got shapes {' and '.join(map(str, shapes))}, which do not broadcast; "
            "counted from the last axis, sizes must be equal or 1"
        )
    return tuple(found.pop() if found else 1 for found in sizes)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    is_scalar = isinstance(value, np.generic) and value.dtype in KERNEL_NAMES
    return is_scalar or isinstance(value, int | float)


def number(name: str, value: Any, dtype: DType) -> Number:
    if not is_number(value):
        raise ProblemError(f"{name} is {shown(value)}; give a number")
    try:
        return Number(value.item() if isinstance(value, np.generic) else value, dtype)
    except ValueError:
        raise ProblemError(
            f"{name} is {shown(value)}, which {dtype} cannot hold; cast the tensor with graph.cast"
        ) from None


def axis(name: str, value: Any, shape: Shape) -> int:
    """Counted from the first."""
    if not is_integer(value) or not -len(shape) <= value < len(shape):
        raise ProblemError(
            f"{name} is {shown(value)}; name one of the {len(shape)} axes of {shape}"
        )
    return int(value) % len(shape)


def axes(name: str, value: Any, shape: Shape) -> tuple[int, ...]:
    """Of one axis, several, or None for all."""
    given = range(len(shape)) if value is None else value if is_sequence(value) else [value]
    found = tuple(axis(name, entry, shape) for entry in given)
    if len(set(found)) < len(found):
        raise ProblemError(f"{name} is {shown(value)}, which names an axis twice")
    return found
