"""The lines that scripts written for MIOpenDriver look for."""

import math
from collections.abc import Sequence

from graphconv.cli.results import Result, Timing
from graphconv.problem.options import channels_first
from graphconv.problem.problem import Problem
from graphconv.selection.request import solver_named
from graphconv.selection.solution import Solution

TITLES = {
    "forward": "Forward",
    "backward_data": "Backward Data",
    "backward_weights": "Backward Weights",
    "backward_bias": "Backward Bias",
}
VERIFICATION_TITLES = {
    "forward": "Forward Convolution",
    "backward_data": "Backward Convolution Data",
    "backward_weights": "Backward Convolution Weights",
    "backward_bias": "Backward Convolution Bias",
}
FAILURE_BITS = {direction: 0x100 << index for index, direction in enumerate(TITLES)}
_STATS_NAMES = {"forward": "fwd", "backward_data": "bwdd", "backward_weights": "bwdw"}


def sizes_line(problem: Problem) -> str:
    shapes = (problem.input_shape, problem.weight_shape, problem.output_shape)
    tensors = zip("xwy", shapes, problem.layout, strict=True)
    sizes = ", ".join(f"{name} {shape} {layout}" for name, shape, layout in tensors)
    return f"Tensors of {problem.dtype}: {sizes}"


def wall_line(direction: str, timing: Timing, set_up_ms: float) -> str:
    # GWSS is MIOpen's query for the workspace size. A plan already knows its own.
    return (
        f"Wall-clock Time {TITLES[direction]} Conv. Elapsed: {timing.wall_ms:.6f} ms, "
        f"Auxiliary API calls: {set_up_ms:.6f} ms (GWSS: 0.0)"
    )


def solution_lines(direction: str, solutions: Sequence[Solution]) -> str:
    lines = [f"{TITLES[direction]} Conv solutions available: {len(solutions)}"]
    lines += [
        f"- id: {found.id} algo: {solver_named(found).algorithm.value}, "
        f"time: {found.time_ms:.6f} ms, ws: {found.workspace_bytes}, name: {found.solver}"
        for found in solutions
    ]
    return "\n".join(lines)


def planned_line(result: Result) -> str:
    return (
        f"{TITLES[result.direction]} Conv. planned: {result.solver}, "
        f"workspace: {result.workspace_bytes} bytes"
    )


def time_lines(direction: str, problem: Problem, solver_name: str | None, timing: Timing) -> str:
    """The bias gradient has no solver, and only a time."""
    title = f"{TITLES[direction]} Conv."
    elapsed = f"GPU Kernel Time {title} Elapsed: {timing.kernel_ms:.6f} ms (average)"
    if solver_name is None:
        return elapsed
    solver = solver_named(solver_name)
    lines = [
        f"MIOpen {title} Algorithm: {solver.algorithm.value}, "
        f"Solution: {solver.number}/{solver.name}",
        elapsed,
        _stats_lines(problem, timing),
    ]
    if problem.bias:
        lines.append(f"GPU Kernel Time {title} Bias Elapsed: 0.000000 ms (fused, so counted above)")
    return "\n".join(lines)


def _stats_lines(problem: Problem, timing: Timing) -> str:
    n, c, *_ = channels_first(problem.input_shape, problem.layout[0])
    _, _, *taps = channels_first(problem.weight_shape, problem.layout[1])
    _, k, *cells = channels_first(problem.output_shape, problem.layout[2])
    if problem.rank == 1:
        taps, cells = [1, *taps], [1, *cells]
    if problem.rank == 3:
        geometry = dict(zip(("do", "ho", "wo", "z", "y", "x"), cells + taps, strict=True))
    else:
        geometry = dict(zip(("ho", "wo", "x", "y"), cells + taps[::-1], strict=True))
    read = sum(math.prod(shape) * dtype.itemsize for shape, dtype in problem.operands.values())
    written = math.prod(problem.result[1]) * problem.result[2].itemsize
    filter_name = "x".join(map(str, taps))
    columns = {
        "name": f"{_STATS_NAMES[problem.direction]}-conv{filter_name}u{problem.stride[0]}",
        "n": n,
        "c": c,
        **geometry,
        "k": k,
        "flopCnt": problem.flops,
        "bytesRead": read,
        "bytesWritten": written,
        "GFLOPs": f"{timing.billions_per_second(problem.flops):.3f}",
        "GB/s": f"{timing.billions_per_second(read + written):.3f}",
        "timeMs": f"{timing.kernel_ms:.6f}",
    }
    return f"stats: {', '.join(columns)}\nstats: {', '.join(map(str, columns.values()))}"
