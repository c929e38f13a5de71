"""Softmax and the norms, in one kernel wherever rows are many: the nodes of rows.cl."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64, accumulator, is_float
from graphconv.kernels.common.expression import (
    Apply,
    Expression,
    Operand,
    apply,
    cast,
    operands_of,
    substitute,
)
from graphconv.kernels.common.strided import VECTOR_BYTES, Strided, gpu_style, group_size
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.traversal import Views, renumbered, without_axes
from graphconv.kernels.reduce.bands import Bands
from graphconv.kernels.reduce.groups import Groups, Norm
from graphconv.kernels.reduce.strips import Strips
from graphconv.kernels.reduce.teams import Teams, power_of_two, results_like, with_outer_axis
from graphconv.scheduler.plan.tasks import DType, Node, TaskGraph

FORMS = ("softmax", "log_softmax", "normalize", "rms")
_JOB = Struct("reduce/rows.cl", "Job")
_WHOLE, _PART, _MERGE = range(3)
_PLANES = 4
_CPU_CACHE_BYTES = 256 * 1024
_GPU_CACHE_BYTES = 128
_GPU_CACHES = (1, 2, 3, 4, 6, 8, 10, 13, 16)
_GPU_LEAST_SHARERS = 8
"""Half as many take a row of 16-bit cells, whose instructions count for more than its bytes."""
_GPU_LANES_ACROSS = 4
"""With lanes along the results, each lane has statistics of its own, which take registers."""
_NVIDIA_GROUP = 1024
_NVIDIA_LONG_CACHES = (64, 80, 100, 104)
"""Cells for each work-item."""
_LONG_ROW = 4096
_SAMPLED = {2: 32}
"""A 16-bit result leaves the float32 sums bits to spare for a centre that is further off."""
_UNCACHED_GROUP = 512
_LINE_BYTES = 128
_CPU_AHEAD_CELLS = 256


def emit_rows(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    axes: Sequence[int],
    form: str,
    expression: Expression,
    operands: Sequence[Strided],
    destination: Strided,
    target: Target,
    *,
    after: Expression | None = None,
    eps: float = 0.0,
    split: bool = True,
    kind: str | None = None,
) -> None:
    """Add the nodes that scale `expression` by its statistics over `axes` of `shape`.

    "normalize" gives mean 0 and variance 1, and "rms" a mean square of 1. `after` reads that value
    as operand `len(operands)`. The destination may not be an operand.

    Long rows can take up to three nodes and two small temporaries, unless `split` is false.
    """
    dtype, own = expression.dtype, len(operands)
    if not is_float(dtype) or not operands_of(expression):
        raise ValueError(f"{form} needs an operand of a float type, not {dtype}")
    if 0 in shape:
        return
    after = cast(after or Operand(own, dtype), destination.tensor.dtype)
    if not isinstance(expression, Operand):
        expression = cast(expression, accumulator(dtype))  # so that every pass rounds it alike
    cells = math.prod(shape[axis] for axis in axes)
    job = _Rows(shape, cells, FORMS.index(form), dtype, eps, kind or form, target)
    (body, finish), sources = renumbered(shape, [expression, _unrounded(after)], operands)
    teams = job.teams(axes, [destination, *sources])
    expressions = {"BODY": body, "AFTER": finish}
    summed = job.first_axes(teams, axes) if split else None
    if kernel := job.of_groups(teams, summed, split=split):
        norm = Norm(job.kind, expressions, form == "normalize", job.sampled, eps, job.total)
        kernel.emit(tasks, name, norm)
        return
    if summed is None:
        if gpu_style(target) and not teams.along:
            teams = replace(teams, width=min(teams.width, _GPU_LANES_ACROSS))
        tasks.add(job.node(name, teams, _WHOLE, expressions))
        return

    (body,), sources = renumbered(shape, [expression], operands)
    statistics = job.emit_statistics(tasks, name, axes, summed, body, sources)
    centre, offset, factor = (Operand(own + i, job.total) for i in range(3))
    value = apply("subtract", cast(expression, job.total), centre)
    value = apply("exp", value) if form == "softmax" else apply("subtract", value, offset)
    value = value if form == "log_softmax" else apply("multiply", value, factor)
    scaled = substitute(after, {own: cast(value, dtype)})
    emit_map(
        tasks, name, shape, scaled, [*operands, *statistics], destination, target, kind=job.kind
    )


def _unrounded(result: Expression) -> Expression:
    """Without a last cast from float32 to 16 bits, which storing repeats."""
    if isinstance(result, Apply) and is_float(result.dtype) and result.dtype.itemsize == 2:
        wide = result.arguments[0]
        if wide.dtype == FLOAT32 and result == cast(wide, result.dtype):
            return wide
    return result


@dataclass(frozen=True)
class _Rows:
    shape: Sequence[int]
    cells: int
    """In a row."""
    form: int
    dtype: DType
    eps: float
    kind: str
    target: Target

    @property
    def total(self) -> DType:
        return accumulator(self.dtype)

    @property
    def sampled(self) -> int:
        return _SAMPLED.get(self.dtype.itemsize, 4)

    def teams(self, axes: Sequence[int], tensors: Sequence[Strided]) -> Teams:
        # Stores at the ends of a row go cell by cell, which short rows of wide cells do not repay.
        repays = self.dtype.itemsize == 2 or self.cells >= _LONG_ROW
        skews = repays and FORMS[self.form].endswith("softmax")
        return Teams.over(self.shape, axes, Views(tensors, self.target), skews=skews)

    def first_axes(self, teams: Teams, axes: Sequence[int]) -> Sequence[int] | None:
        """The axes that parts are summed over, or None if one kernel serves."""
        if outer := teams.outer_axes(axes, _LINE_BYTES):  # groups of a few channels, which lie last
            return outer
        if gpu_style(self.target):
            groups = ceil_div(teams.count * teams.sharers(), group_size(self.target))
            is_idle = 2 * groups <= self.target.device.compute_units and not self.cache(teams)[1]
        else:
            is_idle = teams.count < self.target.device.compute_units or not (
                teams.along or self.cache(teams)[1]
            )
        return axes if is_idle and teams.parts() > 1 else None

    def of_groups(
        self, teams: Teams, summed: Sequence[int] | None, *, split: bool
    ) -> Bands | Strips | None:
        """A kernel that takes whole pixels, for a norm of channels that lie last."""
        groups = None if FORMS[self.form].endswith("softmax") else Groups.of(teams)
        if groups is None:
            return None
        if not gpu_style(self.target):
            return Strips.of(groups)
        reads_twice = summed is not None or not self.cache(teams)[1]
        return Bands.of(groups, self.total) if split and reads_twice else None

    def cache(self, teams: Teams) -> tuple[int | None, int]:
        """The work-items of a team if they matter, and the steps that each then keeps, or 0."""
        packet_bytes = teams.width * self.total.itemsize
        if not gpu_style(self.target):
            steps = _CPU_CACHE_BYTES // packet_bytes
            return None, steps if teams.terms <= steps else 0
        most = teams.most_sharers(group_size(self.target), _LINE_BYTES // 2)
        if teams.along and self.target.device.compute_capability and self.total != FLOAT64:
            most = _NVIDIA_GROUP
        steps = min(_GPU_CACHE_BYTES // packet_bytes, _GPU_CACHES[-1])
        least = _GPU_LEAST_SHARERS // 2 if teams.along and teams.width == 8 else _GPU_LEAST_SHARERS
        sharers = max(ceil_div(teams.terms, steps), min(teams.terms, least))
        sharers = power_of_two(sharers)
        if sharers >= most == _NVIDIA_GROUP:
            # Half as many work-items have twice the registers, and need no more for themselves.
            needed = ceil_div(teams.terms, most // 2) * teams.width
            for size in _NVIDIA_LONG_CACHES:
                fits = 0.75 * size < needed <= size and size % teams.width == 0
                if fits and teams.packet_bytes == VECTOR_BYTES:
                    return most // 2, size // teams.width
        if sharers > most:
            return most if teams.width == 1 else min(most, _UNCACHED_GROUP), 0
        needed = ceil_div(teams.terms, sharers)
        return sharers, min(size for size in _GPU_CACHES if size >= needed)

    def node(
        self,
        name: str,
        teams: Teams,
        stage: int,
        expressions: dict[str, Expression],
        *,
        parts: int = 1,
        part_stride: int = 0,
        read_plane: int = 0,
        stored_plane: int = 0,
        copies: int = 1,
    ) -> Node:
        sharers, cache = self.cache(teams) if stage == _WHOLE else (None, 0)
        return teams.node(
            name,
            self.kind,
            "reduce/rows.cl",
            _JOB(
                cells=self.cells,
                next_row=max(teams.kept[0].strides[1], _CPU_AHEAD_CELLS),
                read_plane=read_plane,
                stored_plane=stored_plane,
                copies=copies,
            ),
            self.total.type(self.eps),
            expressions={"EXPONENTIAL": apply("exp", Operand(0, self.dtype)), **expressions},
            total=self.total,
            parts=parts,
            part_stride=part_stride,
            sharers=sharers,
            defines={
                "FORM": self.form,
                "STAGE": stage,
                "CACHE": cache,
                "SAMPLED": self.sampled,
                "BATCH": cache if cache and sharers else teams.batch,
                "LOWEST": "(-DBL_MAX)" if self.total == FLOAT64 else "(-FLT_MAX)",
            },
        )

    def emit_statistics(
        self,
        tasks: TaskGraph,
        name: str,
        axes: Sequence[int],
        summed: Sequence[int],
        body: Expression,
        sources: Sequence[Strided],
    ) -> list[Strided]:
        """Views of each row's centre, offset and factor."""
        shape, leader = self.shape, sources[0]
        scratch, size = results_like(TaskGraph(), name, shape, summed, leader, self.total)
        parts = self.teams(summed, [scratch, *sources]).parts()
        sums, _ = results_like(
            tasks, f"{name}_sums", shape, summed, leader, self.total, _PLANES * parts
        )
        teams = self.teams(summed, [sums, *sources])
        layout = {"parts": parts, "part_stride": size, "stored_plane": parts * size}
        tasks.add(self.node(f"{name}_parts", teams, _PART, {"BODY": body}, **layout))

        # With a copy for each cell of a run, the last node can take whole rows of the tensor.
        results, _ = results_like(tasks, f"{name}_statistics", shape, summed, leader, self.total, 3)
        copies = math.prod(shape[axis] for axis in axes if axis not in summed)
        sizes = [parts, *(1 if axis in summed else size for axis, size in enumerate(shape))]
        merging = replace(self, shape=sizes)
        tensors = [with_outer_axis(without_axes(results, axes)), with_outer_axis(sums, size)]
        views = Views(tensors, self.target)
        lanes = 1 if gpu_style(self.target) else 16
        teams = Teams.over(sizes, [0, *(axis + 1 for axis in axes)], views, most_lanes=lanes)
        layout = {"read_plane": parts * size, "stored_plane": size, "copies": copies}
        body = Operand(1, self.total)
        tasks.add(merging.node(f"{name}_merge", teams, _MERGE, {"BODY": body}, **layout))
        return [replace(results, offset=i * size) for i in range(3)]
