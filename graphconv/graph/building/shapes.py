"""The methods that rearrange cells and compute nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import MAX_OPERATIONS, GraphCore, Step
from graphconv.graph.operations import views
from graphconv.graph.operations.concat import Concat
from graphconv.graph.operations.resampling import Gather, Pad
from graphconv.graph.tensor import GraphTensor
from graphconv.problem import options
from graphconv.problem.options import Shape, is_sequence, shown


class Shapes(GraphCore):
    def reshape(
        self, x: GraphTensor, shape: Sequence[int], *, name: str | None = None
    ) -> GraphTensor:
        """The cells of x, in order, under `shape`. One size may be -1."""
        with self._step(name, "reshape") as step:
            x = step.own("x", x)
            return step.result(views.reshape(x, _resolved(shape, x)))

    def transpose(
        self, x: GraphTensor, axes: Sequence[int] | None = None, *, name: str | None = None
    ) -> GraphTensor:
        """Axis i of the result is axis `axes[i]` of x. By default they are reversed."""
        with self._step(name, "transpose") as step:
            x = step.own("x", x)
            order = checks.axes("axes", axes, x.shape)[:: -1 if axes is None else 1]
            if len(order) != x.ndim:
                raise ProblemError(
                    f"axes is {shown(axes)}; name each of the {x.ndim} axes of {x.shape}"
                )
            return step.result(views.transpose(x, order))

    def broadcast_to(
        self, x: GraphTensor, shape: Sequence[int], *, name: str | None = None
    ) -> GraphTensor:
        """x, repeated along the axes that it lacks or has one cell on."""
        with self._step(name, "broadcast_to") as step:
            x, shape = step.own("x", x), checks.any_shape("shape", shape)
            if checks.broadcast_shape("broadcast_to", [x.shape, shape]) != shape:
                raise ProblemError(f"shape is {shape}, which is smaller than x's {x.shape}")
            return step.result(views.broadcast(x, shape))

    def slice(self, x: GraphTensor, index: Any, *, name: str | None = None) -> GraphTensor:
        """`x[index]`, of integers, slices, None and `...`."""
        with self._step(name, "slice") as step:
            x = step.own("x", x)
            ranges, shape = _indexed(x.shape, index if isinstance(index, tuple) else (index,))
            return step.result(step.reshape(step.add(views.sliced(x, ranges)), shape))

    def split(
        self,
        x: GraphTensor,
        sections: int | Sequence[int],
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> list[GraphTensor]:
        """That many equal pieces along `axis`, or the pieces between the indices in a list."""
        with self._step(name, "split") as step:
            x = step.own("x", x)
            axis, pieces = checks.axis("axis", axis, x.shape), []
            ranges = [range(size) for size in x.shape]
            for number, kept in enumerate(_sections(sections, x.shape[axis])):
                ranges[axis] = kept
                pieces.append(step.result(views.sliced(x, ranges), f"{step.name}.{number}"))
            return pieces

    def concat(
        self, tensors: Sequence[GraphTensor], axis: int, *, name: str | None = None
    ) -> GraphTensor:
        """The tensors one after another along `axis`."""
        with self._step(name, "concat") as step:
            given = checks.entries("tensors", tensors, "this graph's tensors")
            if not given:
                raise ProblemError("tensors is empty; give concat at least one")
            pieces = tuple(step.own(f"tensors[{i}]", piece) for i, piece in enumerate(given))
            first = pieces[0].shape
            axis = checks.axis("axis", axis, first)
            for index, piece in enumerate(pieces):
                checks.check_dtype("concat", f"tensors[{index}]", piece, pieces[0].dtype)
                if piece.ndim != len(first) or _with_size(piece.shape, axis, first[axis]) != first:
                    raise ProblemError(
                        f"tensors[{index}] of concat has shape {piece.shape} and tensors[0] has "
                        f"{first}; they may differ only on axis {axis}"
                    )
            shape = _with_size(first, axis, sum(piece.shape[axis] for piece in pieces))
            return step.result(Concat(step.name, pieces, step.value(shape, pieces[0].dtype), axis))

    def take(
        self, x: GraphTensor, indices: Any, axis: int | None = None, *, name: str | None = None
    ) -> GraphTensor:
        """The slices of x at `indices` along `axis`, or its cells if that is None.

        `indices` is a tensor, or integers on the host. Negative ones count from the end.
        """
        with self._step(name, "take") as step:
            x = step.own("x", x)
            x = step.reshape(x, (x.size,)) if axis is None else x
            axis = checks.axis("axis", 0 if axis is None else axis, x.shape)
            chosen = self._indices(step, indices, x.shape[axis])
            flat = step.reshape(chosen, _with_size((1,) * x.ndim, axis, chosen.size))
            shape = checks.any_shape(
                "the result's shape", x.shape[:axis] + chosen.shape + x.shape[axis + 1 :]
            )
            return step.result(step.reshape(_gather(step, x, flat, axis), shape))

    def take_along_axis(
        self, x: GraphTensor, indices: Any, axis: int, *, name: str | None = None
    ) -> GraphTensor:
        """For each of `indices`, the cell of x that lies there, but at that index on `axis`."""
        with self._step(name, "take_along_axis") as step:
            x = step.own("x", x)
            axis = checks.axis("axis", axis, x.shape)
            chosen = self._indices(step, indices, x.shape[axis])
            if chosen.ndim != x.ndim:
                raise ProblemError(
                    f"indices has shape {chosen.shape}; give it the axes of x's {x.shape}"
                )
            return step.result(_gather(step, x, chosen, axis))

    def pad(
        self,
        x: GraphTensor,
        widths: Any,
        mode: str = "constant",
        *,
        value: float = 0,
        name: str | None = None,
    ) -> GraphTensor:
        """x with more cells around it: of `value`, or by "reflect", "edge" or "wrap".

        `widths` is (before, after) for each axis, or one such pair or one integer for all.
        """
        with self._step(name, "pad") as step:
            x, mode = (
                step.own("x", x),
                options.one_of("mode", mode, ("constant", "reflect", "edge", "wrap")),
            )
            checks.check_computable("pad", "x", x.dtype)
            pairs, cell = _widths(widths, x.ndim), checks.number("value", value, x.dtype)
            shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
            if x.size:
                return step.result(
                    Pad(step.name, (x,), step.value(shape, x.dtype), pairs, mode, cell)
                )
            if mode != "constant" and any(
                old == 0 < new for old, new in zip(x.shape, shape, strict=True)
            ):
                raise ProblemError(
                    f"x has shape {x.shape}; only mode 'constant' can pad an empty axis"
                )
            return step.result(step.fill(shape, cell.value, x.dtype))

    def _indices(self, step: Step, indices: Any, length: int) -> GraphTensor:
        """Those that are known now must be in range."""
        if isinstance(indices, GraphTensor):
            tensor = step.own("indices", indices)
        else:
            tensor = step.constant(_integers("indices", indices))
        if tensor.dtype.kind not in "iu":
            raise ProblemError(f"indices is {tensor.dtype}; give integers")
        snapshot = step.constants.get(tensor) or self._constants.get(tensor)
        known = np.frombuffer(snapshot.data, tensor.dtype) if snapshot else np.zeros(0, int)
        for index in map(int, (known.min(), known.max()) if known.size else ()):
            if not -length <= index < length:
                raise ProblemError(
                    f"indices holds {index}, which is out of range for an axis of {length}"
                )
        if tensor.size and not length:
            raise ProblemError("x is empty on the axis that indices choose along")
        return tensor


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _gather(step: Step, x: GraphTensor, indices: GraphTensor, axis: int) -> GraphTensor:
    checks.check_computable("take", "x", x.dtype)
    shape = checks.broadcast_shape("take_along_axis", [_with_size(x.shape, axis, 1), indices.shape])
    return step.add(Gather(step.name, (x, indices), step.value(shape, x.dtype), axis))


def _integers(role: str, value: Any) -> Any:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.size and array.dtype.kind not in "iu":
        raise ProblemError(f"{role} is {shown(value)}; give integers")
    return array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)


def _resolved(shape: Any, x: GraphTensor) -> Shape:
    given = list(shape) if is_sequence(shape) else [shape]
    free = [axis for axis, size in enumerate(given) if checks.is_integer(size) and size == -1]
    sizes = checks.any_shape(
        "shape", [1 if axis in free[:1] else n for axis, n in enumerate(given)]
    )
    if free and 0 not in sizes:
        sizes = _with_size(sizes, free[0], x.size // math.prod(sizes))
    elif free:
        raise ProblemError(f"shape is {shown(shape)}, which is empty whatever -1 stands for")
    if math.prod(sizes) != x.size:
        raise ProblemError(
            f"shape is {shown(shape)}, which does not hold the {x.size} cells of {x.shape}"
        )
    return sizes


def _indexed(shape: Shape, index: tuple[Any, ...]) -> tuple[list[range], Shape]:
    """What is kept of each axis, and the result's shape."""
    named = sum(entry is not None and entry is not Ellipsis for entry in index)
    gaps = [place for place, entry in enumerate(index) if entry is Ellipsis]
    if named > len(shape) or len(gaps) > 1:
        raise ProblemError(
            f"index {shown(index)} is too long for the shape {shape}, or has ... twice"
        )
    gap = gaps[0] if gaps else len(index)
    ranges: list[range] = []
    result = []
    for entry in (*index[:gap], *[slice(None)] * (len(shape) - named), *index[gap + 1 :]):
        if entry is None:
            result.append(1)
            continue
        cells = range(shape[len(ranges)])
        try:
            kept = cells[entry if isinstance(entry, slice) or checks.is_integer(entry) else None]  # type: ignore[index]
        except IndexError:
            raise ProblemError(
                f"index {shown(entry)} is out of range for axis {len(ranges)} of {shape}"
            ) from None
        except (TypeError, ValueError):
            raise ProblemError(
                f"index holds {shown(entry)}; use integers, slices whose step is not 0, None and "
                "..., or graph.take for a list of indices"
            ) from None
        ranges.append(kept if isinstance(kept, range) else range(kept, kept + 1))
        result += [len(kept)] if isinstance(kept, range) else []
    return ranges, checks.any_shape("the result's shape", result)


def _sections(sections: Any, size: int) -> list[range]:
    if is_sequence(sections):
        cuts = _integers("sections", sections).ravel().tolist()
    else:
        count = options.integer("sections", sections, 1)
        if size % count or count > MAX_OPERATIONS:
            raise ProblemError(
                f"sections is {count}; give a divisor of the axis's {size} cells, up to "
                f"{MAX_OPERATIONS}, or a list of the indices to cut at"
            )
        cuts = [size // count * number for number in range(1, count)]
    return [range(size)[start:end] for start, end in itertools.pairwise([0, *cuts, size])]


def _widths(widths: Any, rank: int) -> tuple[tuple[int, int], ...]:
    try:
        pairs = np.broadcast_to(_integers("widths", widths), (rank, 2)).tolist()
    except ValueError:
        raise ProblemError(
            f"widths is {shown(widths)}; give (before, after) for each of the {rank} axes, "
            "or one such pair or one integer for all"
        ) from None
    return tuple(
        (options.integer("widths", a, 0, widths), options.integer("widths", b, 0, widths))
        for a, b in pairs
    )
