"""The nodes of a squeeze-and-excitation: each channel's mean, two small products, and a map."""

from dataclasses import dataclass
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, KERNEL_NAMES
from graphconv.kernels.common.expression import Expression, Operand, apply, render
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    VECTOR_BYTES,
    cpu_width,
    gpu_style,
    group_size,
    memory_time_s,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.fused.numbers import has_few_numbers, padded_numbers
from graphconv.scheduler.plan.tasks import DType, Node, Program, TaskGraph, Tensor, read, write

_JOB = Struct("fused/gate.cl", "Job")
_MOST_HIDDEN = 256
_MOST_FLOAT32_HIDDEN = 64
"""With more, a GPU has few teams for the parts, and their running sums pass 1e-6."""
_CHANNEL_MULTIPLE = 8
_MOST_SAMPLE_CELLS = 1 << 26
_MOST_REREAD_WEIGHTS = 1 << 20
_MOST_PARTS = 128
"""That spans may cut a sample into. Every tile adds up all of them."""
_GPU_COLUMNS, _CPU_COLUMNS = 8, 64
_GPU_ROWS_AT_ONCE = 4
_CPU_TILE_CELLS = 1 << 14
_TILES_PER_UNIT = 4
_QUOTIENT = apply("divide", Operand(0, FLOAT32), Operand(1, FLOAT32))


@dataclass(frozen=True)
class Gate:
    """`gated(gate(hidden(mean(x) @ first + bias) @ second + bias), x, other)`, for each sample."""

    samples: int
    positions: int
    channels: int
    units: int
    """Between the two products."""
    hidden: Expression
    gate: Expression
    gated: Expression

    @property
    def dtype(self) -> DType:
        return self.gated.dtype

    @property
    def is_supported(self) -> bool:
        """Each sample reads the weights anew, which must cost little beside its own cells."""
        reread = (self.samples - 1) * self.units * self.channels
        return (
            self.dtype in (FLOAT16, BFLOAT16, FLOAT32)
            and self.channels % _CHANNEL_MULTIPLE == 0
            and min(self.samples, self.positions, self.channels, self.units) > 0
            and self.positions * self.channels <= _MOST_SAMPLE_CELLS
            and self.units <= (_MOST_FLOAT32_HIDDEN if self.dtype == FLOAT32 else _MOST_HIDDEN)
            and (self.units <= self.positions or reread <= _MOST_REREAD_WEIGHTS)
            and has_few_numbers(self.hidden, self.gate, self.gated)
        )


class GateTensors(NamedTuple):
    """All are whole, with the channels last. Both weights have a row for each hidden unit."""

    x: Tensor
    first: Tensor
    second: Tensor
    first_bias: Tensor | None
    second_bias: Tensor | None
    other: Tensor | None
    y: Tensor


def emit_gate(tasks: TaskGraph, gate: Gate, tensors: GateTensors, target: Target) -> None:
    width, group = _width(gate, target), group_size(target)
    tiling = _tiling(gate, width, target)
    job = _JOB(
        positions=gate.positions,
        vectors=gate.channels // width,
        hidden=gate.units,
        **tiling,
        has_first_bias=tensors.first_bias is not None,
        has_second_bias=tensors.second_bias is not None,
        hidden_numbers=padded_numbers(gate.hidden),
        gate_numbers=padded_numbers(gate.gate),
        gated_numbers=padded_numbers(gate.gated),
    )
    tiles = gate.samples * tiling["spans"] * tiling["slices"]
    parts = tasks.temporary("parts", (tiles, gate.units), FLOAT32)
    x, first, second, first_bias, second_bias, other, y = tensors
    sources = {
        "squeeze": ((x, first), parts),
        "excite": ((x, other, parts, first_bias, second, second_bias), y),
    }
    code = _program(gate, width, other is not None, target)
    for name, (inputs, result) in sources.items():
        arguments = (*(read(tensor) if tensor else None for tensor in inputs), write(result), job)
        time_s = memory_time_s(sum(t.nbytes for t in (*inputs, result) if t), target)
        tasks.add(Node(name, name, code, name, arguments, (tiles * group,), (group,), time_s))


def _width(gate: Gate, target: Target) -> int:
    if gpu_style(target):
        return VECTOR_BYTES // gate.dtype.itemsize
    widest = cpu_width(target, gate.dtype)
    return _CHANNEL_MULTIPLE if gate.channels % widest else widest


def _tiling(gate: Gate, width: int, target: Target) -> dict[str, int]:
    """Slices share the weights out, and spans read them again. A CPU wants long runs of cells."""
    vectors, wanted = gate.channels // width, _TILES_PER_UNIT * target.device.compute_units
    if gpu_style(target):
        columns = min(vectors, _GPU_COLUMNS, group_size(target))
        least_span = _GPU_ROWS_AT_ONCE * (group_size(target) // columns)
    else:
        slices = ceil_div(vectors, _CPU_COLUMNS)
        least_span = max(_CPU_TILE_CELLS // (vectors // slices * width), 2 * gate.units)
        if gate.positions < 2 * least_span:
            cores = ceil_div(target.device.compute_units, gate.samples)
            slices = max(slices, min(cores, gate.positions * gate.channels // _CPU_TILE_CELLS))
        columns = ceil_div(vectors, slices)
    slices = ceil_div(vectors, columns)
    most = min(ceil_div(wanted, gate.samples * slices), ceil_div(_MOST_PARTS, slices))
    span = ceil_div(gate.positions, max(min(most, gate.positions // least_span), 1))
    spans = ceil_div(gate.positions, span)
    return {"span": span, "columns": columns, "spans": spans, "slices": slices}


def _program(gate: Gate, width: int, has_other: bool, target: Target) -> Program:
    is_gpu, name = gpu_style(target), KERNEL_NAMES[gate.dtype]
    code = program(
        "fused/gate_gpu.cl" if is_gpu else "fused/gate_cpu.cl",
        INPUT=name,
        RESULT=name,
        WIDTH=width,
        GROUP=group_size(target),
        MOST_COLUMNS=_GPU_COLUMNS if is_gpu else _CPU_COLUMNS,
        HAS_OTHER=has_other,
        WIDE=False,
    )
    for function in (
        render(_QUOTIENT, "quotient"),
        render(gate.hidden, "hidden"),
        render(gate.gate, "gate", (1 if is_gpu else width,)),
        render(gate.gated, "gated", (width,)),
    ):
        code = function.prepended_to(code)
    return code
