"""Resampling by a sparse matrix on each axis: the nodes of taps.cl.

The gradient of a pool, a resize or a padding is the same with the matrices transposed. So each cell
gathers its own terms in a fixed order, and nothing needs an atomic.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphconv.kernels.common.dtypes import INT32, accumulator
from graphconv.kernels.common.expression import value_type
from graphconv.kernels.common.strided import Strided, dense_strides, gpu_style
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import Counter, Views, coordinate, footprint, without_axes
from graphconv.scheduler.plan.tasks import Access, Role, TaskGraph, read

MODES = ("blend", "choose", "route")
_JOB = Struct("training/taps.cl", "Job")
_ENTRY = np.dtype([("output", INT32), ("input", INT32), ("weight", np.float64)])
_AXES = 3


@dataclass(frozen=True)
class Taps:
    """Which inputs each output of one axis reads, and with what weights."""

    outputs: int
    inputs: int
    _entries: bytes
    """Sorted by output."""

    @staticmethod
    def of(inputs: int, cells: NDArray[Any], weights: ArrayLike = 1.0) -> "Taps":
        """`cells[output, tap]` is an input. Those that lie outside the axis are left out."""
        outputs, taps = np.nonzero((cells >= 0) & (cells < inputs))
        entries = np.empty(len(outputs), _ENTRY)
        entries["output"], entries["input"] = outputs, cells[outputs, taps]
        entries["weight"] = np.broadcast_to(weights, cells.shape)[outputs, taps]
        return Taps(len(cells), inputs, entries.tobytes())

    @property
    def entries(self) -> NDArray[Any]:
        return np.frombuffer(self._entries, _ENTRY)

    @property
    def transposed(self) -> "Taps":
        entries = self.entries[np.argsort(self.entries["input"], kind="stable")]
        entries["output"], entries["input"] = entries["input"].copy(), entries["output"].copy()
        return Taps(self.inputs, self.outputs, entries.tobytes())


def emit_taps(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    tables: Mapping[int, Taps],
    sources: Sequence[Strided],
    destination: Strided,
    target: Target,
    *,
    mode: str = "blend",
) -> None:
    """`shape` is the destination's, and `tables` has one to three of its axes, in order.

    "choose" gives int32 positions, and "route" takes such as a second source.
    """
    dtype, real = sources[0].tensor.dtype, accumulator(sources[0].tensor.dtype)
    entries = np.concatenate([table.entries for table in tables.values()])
    counts = [np.bincount(t.entries["output"], minlength=t.outputs) for t in tables.values()]
    first_rows = np.cumsum([0, *map(len, counts)]).tolist()
    steps = dense_strides([t.outputs if mode == "route" else t.inputs for t in tables.values()])
    unused = _AXES - len(tables)
    counters = [Counter((0,) * len(shape))] * unused
    fields = [{"stride": 0, "choice_stride": 0, "first_row": 0, "position_step": 0}] * unused
    for axis, row, step in zip(tables, first_rows, steps, strict=False):
        counters.append(coordinate(len(shape), axis, offset=row))
        strides = {"stride": sources[0].strides[axis], "choice_stride": sources[-1].strides[axis]}
        fields.append({**strides, "first_row": row, "position_step": step})

    pitch = math.gcd(*(source.strides[axis] for source in sources for axis in tables))
    views = Views([destination, *(without_axes(v, tables) for v in sources)], target, counters)
    sweep = Sweep.over(shape, views, most_lanes=math.gcd(pitch, 16) if gpu_style(target) else 16)
    if sweep.counter_of_lanes >= 0:
        sweep = Sweep.over(shape, views, most_lanes=1)

    def constant(role: str, table: NDArray[Any]) -> Access:
        data = table.tobytes()
        return read(tasks.tensor(f"{name}_{role}", table.shape, table.dtype, Role.CONSTANT, data))

    source_shape = [tables[i].inputs if i in tables else size for i, size in enumerate(shape)]
    node = sweep.node(
        name,
        mode,
        "training/taps.cl",
        constant("starts", np.cumsum(np.concatenate([[0], *counts])).astype(INT32)),
        constant("cells", entries["input"]),
        constant("weights", entries["weight"].astype(real)) if mode == "blend" else None,
        _JOB(axis=fields),
        packets=1,
        read_bytes=sum(footprint(source_shape, source) for source in sources),
        defines={
            "MODE": MODES.index(mode),
            "AXES": len(tables),
            "REAL": value_type(real),
            "MASK": "long" if dtype.itemsize == 8 else "int",
        },
    )
    tasks.add(node)
