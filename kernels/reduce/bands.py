"""A group norm with channels last that reads its input once, on Hopper: the nodes of bands.cl."""

from dataclasses import dataclass

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import FLOAT32, INT32
from graphconv.kernels.common.strided import VECTOR_BYTES, Strided, memory_time_s
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu.search import HOPPER_LOCAL_BYTES, limit_registers
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.move.strided_sum import emit_fill
from graphconv.kernels.reduce.groups import Groups, Norm
from graphconv.kernels.reduce.teams import power_of_two
from graphconv.scheduler.plan.tasks import DType, Node, TaskGraph, update, write

_JOB = Struct("reduce/bands.cl", "Job")
_SIZES = (256, 320)
_RESIDENT = 2
"""Work-groups on a compute unit. One moves cells while the other waits."""
_RESERVED_BYTES = 1024
"""Of local memory, for each work-group."""
_RECORDS = 8
_MEETING_STEPS = 60
"""What adding up a band and merging the image's sums cost, beside the band's own steps."""
_WARP = 32


@dataclass(frozen=True)
class Bands:
    groups: Groups
    size: int
    """Of a work-group."""

    @staticmethod
    def of(groups: Groups, total: DType) -> "Bands | None":
        """None unless a work-group can take whole pixels, and an image is few enough bands."""
        target, columns = groups.views.target, groups.channels.length // groups.width
        if target.backend not in (None, "wgmma") or warp_group.refusal(target, "wgmma"):
            return None
        size = min(_SIZES, key=lambda size: size % columns / size)
        has_packets = total == FLOAT32 and groups.width * groups.cell_bytes == VECTOR_BYTES
        fits = max(columns, power_of_two(groups.count)) <= size <= target.device.max_work_group_size
        bands = Bands(groups, size)
        return bands if has_packets and fits and bands.counts else None

    @property
    def target(self) -> Target:
        return self.groups.views.target

    @property
    def rows(self) -> int:
        """The pixels in a step."""
        return self.size * self.groups.width // self.groups.channels.length

    @property
    def steps(self) -> int:
        """In an image."""
        return ceil_div(self.groups.pixels.length, self.rows)

    @property
    def kept_steps(self) -> int:
        room = (HOPPER_LOCAL_BYTES + _RESERVED_BYTES) // _RESIDENT - _RESERVED_BYTES
        if not warp_group.is_native(self.target):
            room = min(room, self.target.device.local_bytes)
        sums_bytes = (self.size * (self.groups.width + 1) + 16) * FLOAT32.itemsize
        return (room - sums_bytes) // (self.size * VECTOR_BYTES)

    @property
    def sharer_bits(self) -> int:
        return min(self.size // power_of_two(self.groups.count), _WARP).bit_length() - 1

    @property
    def slots(self) -> int:
        """The work-groups that run at once."""
        return _RESIDENT * self.target.device.compute_units

    @property
    def counts(self) -> range:
        """The numbers of bands that an image may be cut into."""
        most = min(_RECORDS << self.sharer_bits, self.slots)
        return range(ceil_div(self.steps, self.kept_steps), most + 1)

    def time_in_steps(self, bands: int) -> int:
        rounds = ceil_div(self.groups.image_count, self.slots // bands)
        return rounds * (ceil_div(self.steps, bands) + _MEETING_STEPS)

    def emit(self, tasks: TaskGraph, name: str, norm: Norm) -> None:
        groups, target, images = self.groups, self.target, self.groups.image_count
        steps = ceil_div(self.steps, min(self.counts, key=self.time_in_steps))
        bands = ceil_div(self.steps, steps)
        crews = min(self.slots // bands, images)
        code, shared = groups.traversal(groups.channels.length).launch(
            "reduce/bands.cl",
            images,
            norm.expressions,
            GROUP=self.size,
            TOTAL="float",
            INDEX="int",
            ALONG=True,
            KEPT_RANK=0,
            BATCH=1,
            CENTRES=norm.centres,
            STEPS=self.kept_steps,
            RECORDS=_RECORDS,
            EMULATED=not warp_group.is_native(target),
        )
        job = _JOB(
            run=divisor(groups.run),
            groups=groups.count,
            sharer_bits=self.sharer_bits,
            rows=self.rows,
            band=steps * self.rows,
            sample=ceil_div(steps, norm.sampled) * self.rows,
            bands=bands,
            crews=crews,
        )
        records = tasks.temporary(f"{name}_records", (images, groups.count, bands, 4), FLOAT32)
        counters = tasks.temporary(f"{name}_counters", (images,), INT32)
        emit_fill(tasks, f"{name}_clear", (images,), Strided(counters, (1,)), target)
        arguments = (*shared, job, FLOAT32.type(norm.eps), write(records), update(counters))
        code = limit_registers(code, target, _RESIDENT * self.size)
        sizes = (crews * bands * self.size,), (self.size,)
        time_s = memory_time_s(groups.moved_bytes, target, 0.7)
        tasks.add(Node(name, norm.kind, code, "bands", arguments, *sizes, time_s))
