"""Checks one option at a time, and returns its normal form."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from graphconv.problem.limits import MAX_EXTENT
from graphconv.scheduler.plan.tasks import DType

Shape: TypeAlias = tuple[int, ...]
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Literal["valid", "same"] | Sequence[int | Sequence[int]]
LayoutName: TypeAlias = Literal["NCHW", "NHWC", "NCW", "NWC", "NCDHW", "NDHWC"]
Layout: TypeAlias = LayoutName | Sequence[LayoutName]
Activation: TypeAlias = Literal["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "hard_swish"]
OptIn: TypeAlias = Literal["winograd", "tf32", "atomics"]
Allow: TypeAlias = OptIn | Iterable[OptIn]

DTYPES = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT8)
OPT_INS: tuple[OptIn, ...] = get_args(OptIn)
LAYOUTS: dict[str, LayoutName] = {
    name: "NHWC" if name.endswith("C") else "NCHW" for name in get_args(LayoutName)
}


def shown(value: object) -> str:
    """A short form for messages, whatever the value's size."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "an enormous value"


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: Any, least: int, whole: object = None) -> int:
    """`value` is the argument itself, or one entry of `whole`."""
    if isinstance(value, bool | np.bool_):
        number = None
    else:
        try:
            number = operator.index(value)
        except TypeError:
            number = None
    if number is not None and least <= number <= MAX_EXTENT:
        return number
    found = f"is {shown(value)}" if whole is None else f"{shown(whole)} holds {shown(value)}"
    raise ProblemError(f"{name} {found}; use an integer from {least} to the limit of {MAX_EXTENT}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise ProblemError(f"{name} is {shown(value)}; use True or False")


def one_of(name: str, value: object, choices: tuple[str | None, ...]) -> Any:
    if (value is None or isinstance(value, str)) and value in choices:
        return choices[choices.index(value)]
    raise ProblemError(f"{name} is {shown(value)}; use {' or '.join(map(repr, choices))}")


def tensor_shape(name: str, value: Any, *, batched: bool) -> Shape:
    """Only the first axis of a `batched` tensor may be empty."""
    if not is_sequence(value) or not 3 <= len(value) <= 5:
        raise ProblemError(
            f"{name} is {shown(value)}; give 3 to 5 sizes: "
            f"{'the batch, the channels' if batched else 'two channel counts'} "
            "and one to three spatial axes"
        )
    return tuple(
        integer(name, size, 0 if batched and i == 0 else 1, value) for i, size in enumerate(value)
    )


def per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    if not is_sequence(value):
        return (integer(name, value, least),) * rank
    _check_length(name, value, rank)
    return tuple(integer(name, entry, least, value) for entry in value)


def explicit_padding(value: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """(before, after) for each axis, from any form but a name."""
    if not is_sequence(value):
        cells = integer("padding", value, 0)
        return ((cells, cells),) * rank
    is_pair = rank == 1 and len(value) == 2 and not any(map(is_sequence, value))
    entries = [value] if is_pair else value
    _check_length("padding", entries, rank)
    pairs = []
    for entry in entries:
        if is_sequence(entry) and len(entry) != 2:
            raise ProblemError(
                f"padding {shown(value)} holds {shown(entry)}; "
                "use an integer or (before, after) for each axis"
            )
        before, after = entry if is_sequence(entry) else (entry, entry)
        pairs.append((integer("padding", before, 0, value), integer("padding", after, 0, value)))
    return tuple(pairs)


def _check_length(name: str, value: Sequence[object], rank: int) -> None:
    if len(value) != rank:
        raise ProblemError(
            f"{name} {shown(value)} has {len(value)} entries for {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; give one integer, or one entry per axis"
        )


def single_layout(value: object) -> LayoutName:
    """Either "NCHW" or "NHWC"."""
    return LAYOUTS[one_of("layout", value, tuple(LAYOUTS))]


def layout_triple(value: Any) -> tuple[LayoutName, LayoutName, LayoutName]:
    """The layouts of x, w and y."""
    if not is_sequence(value):
        value = (value,) * 3
    if len(value) != 3:
        raise ProblemError(f"layout is {shown(value)}; give one name, or three: for x, w and y")
    return single_layout(value[0]), single_layout(value[1]), single_layout(value[2])


def element_type(value: Any) -> DType:
    """In the host's byte order."""
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None:
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        if native in DTYPES:
            return DTYPES[DTYPES.index(native)]
    names = ", ".join(known.name for known in DTYPES)
    found = shown(value) if dtype is None else dtype
    raise ProblemError(f"dtype is {found}; use one of {names}, for example with astype('float32')")


def channels_first(shape: Shape, layout: str) -> Shape:
    """A shape given in `layout`, in NCHW's order."""
    return shape if layout == "NCHW" else (shape[0], shape[-1], *shape[1:-1])


def in_layout(shape: Shape, layout: str) -> Shape:
    """The inverse of `channels_first`."""
    return shape if layout == "NCHW" else (shape[0], *shape[2:], shape[1])
