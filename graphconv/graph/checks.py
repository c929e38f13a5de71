"""Checks the arguments of a graph's operations, and works out the shapes of their results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.dataflow import GraphTensor
from graphconv.kernels.common.dtypes import BFLOAT16, KERNEL_NAMES
from graphconv.kernels.common.strided import MAX_DIMENSIONS
from graphconv.kernels.common.window import Window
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
    shape = tuple(options.integer(name, size, 0, value) for size in sizes)
    elements = math.prod(size or 1 for size in shape)
    check_limit(f"elements of {name} {shape}", elements, MAX_ELEMENTS, "work on it in pieces")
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
    if dtype not in (taken := list(KERNEL_NAMES)[:6]):
        known = ", ".join(known.name for known in taken)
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


def broadcast_shape(a: GraphTensor, b: GraphTensor) -> Shape:
    rank = max(len(a.shape), len(b.shape))
    pairs = list(zip(*((1,) * (rank - len(t.shape)) + t.shape for t in (a, b)), strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ProblemError(
            f"add got shapes {a.shape} and {b.shape}, which do not broadcast; "
            "counted from the last axis, sizes must be equal or 1"
        )
    return tuple(n if m == 1 else m for m, n in pairs)


def concatenated(tensors: Sequence[GraphTensor], axis: Any) -> tuple[int, Shape]:
    """The axis, counted from the first, and the result's shape."""
    first, rank = tensors[0].shape, len(tensors[0].shape)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ProblemError(f"axis is {shown(axis)}; name one of the {rank} axes of {first}")
    axis = int(axis) % rank
    before, after = first[:axis], first[axis + 1 :]
    for index, tensor in enumerate(tensors):
        shape = tensor.shape
        if len(shape) != rank or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ProblemError(
                f"tensors[{index}] of concat has shape {shape} and tensors[0] has {first}; "
                f"they may differ only on axis {axis}"
            )
    return axis, (*before, sum(tensor.shape[axis] for tensor in tensors), *after)


def pool_windows(
    shape: Shape, size: Any, stride: Any, padding: Any, layout: str
) -> tuple[tuple[Window, ...], Shape]:
    """The windows, and the result's shape."""
    shape = options.tensor_shape("x's shape", shape, batched=True)
    batch, channels, *cells = options.channels_first(shape, layout)
    sizes = options.per_axis("size", size, len(cells), 1)
    strides = sizes if stride is None else options.per_axis("stride", stride, len(cells), 1)
    paddings = options.per_axis("padding", padding, len(cells), 0)
    check_limit(f"cells of size {sizes}", math.prod(sizes), MAX_EXTENT, "pool in two steps")
    windows = []
    for count, taps, step, pad in zip(cells, sizes, strides, paddings, strict=True):
        if 2 * pad > taps:
            raise ProblemError(f"padding is {paddings}; keep it within half of size {sizes}")
        if count + 2 * pad < taps:
            raise ProblemError(
                f"size {sizes} exceeds an input of {tuple(cells)} with padding {paddings}; "
                "use a smaller window, or check the layout"
            )
        check_limit("cells on a padded axis", count + 2 * pad, MAX_EXTENT, "pool it in pieces")
        windows.append(Window(count, (count + 2 * pad - taps) // step + 1, taps, step, 1, pad))
    result = (batch, channels, *(window.positions for window in windows))
    return tuple(windows), options.in_layout(result, layout)


def launch_sizes(
    global_size: Any, local_size: Any, outputs: Sequence[GraphTensor]
) -> tuple[Shape, Shape | None]:
    def sizes(name: str, value: Any, least: int) -> Shape:
        given = value if is_sequence(value) else [value]
        if not 1 <= len(given) <= 3:
            raise ProblemError(f"{name} is {shown(value)}; give one to three sizes")
        return tuple(options.integer(name, size, least, value) for size in given)

    whole = sizes("global_size", global_size, 0)
    if 0 in whole and (unwritten := [tensor.shape for tensor in outputs if tensor.size]):
        raise ProblemError(
            f"global_size is {whole}, so nothing would write the output of shape {unwritten[0]}; "
            "give sizes from 1, or only empty outputs"
        )
    if local_size is None:
        return whole, None
    group = sizes("local_size", local_size, 1)
    if len(group) != len(whole) or any(n % m for n, m in zip(whole, group, strict=True)):
        raise ProblemError(
            f"local_size {group} does not divide global_size {whole}; "
            "give a divisor for each axis, or None"
        )
    return whole, group


def output_kinds(outputs: Any) -> list[tuple[Shape, DType]]:
    kinds = []
    for index, entry in enumerate(entries("outputs", outputs, "(shape, dtype) pairs")):
        name = f"outputs[{index}]"
        if not is_sequence(entry) or len(entry) != 2:
            raise ProblemError(f"{name} is {shown(entry)}; give a (shape, dtype) pair")
        kinds.append(
            (any_shape(f"{name}'s shape", entry[0]), any_dtype(f"{name}'s type", entry[1]))
        )
    if not kinds:
        raise ProblemError("outputs is empty; give a (shape, dtype) pair for each that is written")
    return kinds


def scalar_values(scalars: Any) -> tuple[np.generic, ...]:
    """Copies, since a struct may be a view of an array."""
    values: list[Any] = []
    for index, value in enumerate(entries("scalars", scalars, "NumPy scalars")):
        sized = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
        if not sized or value.dtype.hasobject or value.dtype.kind in "SU":
            raise ProblemError(
                f"scalars[{index}] is {shown(value)}, whose size in the kernel is unknown; "
                "give a NumPy scalar, such as np.float32(2) or np.int32(2)"
            )
        values.append(np.array(value)[()])
    return tuple(values)


def build_options(value: Any) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) else entries("options", value, "strings")
    return tuple(text("an entry of options", word) for word in words if word != "")
