"""The device's measured peaks, and the least time that they allow a convolution."""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import peer
import pyopencl as cl
import torch

from graphconv import Problem

CHAINS = 12
"""Independent sums: enough to fill two pipes, and few enough for sixteen registers."""
MULTIPLY_ADDS = """
kernel void multiply_adds(global LANES *sink, float factor, int steps) {
    LANES sums[CHAINS];
    _Pragma("unroll") for (int i = 0; i < CHAINS; i++) sums[i] = i + get_global_id(0);
    _Pragma("unroll 8") for (int step = 0; step < steps; step++)
        _Pragma("unroll") for (int i = 0; i < CHAINS; i++)
            sums[i] = fma(sums[i], (LANES)factor, (LANES)factor);
    _Pragma("unroll") for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    sink[get_global_id(0)] = sums[0];
}
"""


@dataclass(frozen=True)
class Roofline:
    flops: float
    bandwidth: float
    """Bytes a second, read and written."""

    def least_ms(self, problem: Problem) -> float:
        """If every operand crosses main memory once. Those that stay in a cache can beat it."""
        tensors = [*problem.operands.values(), problem.result[1:]]
        moved = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
        return 1e3 * max(problem.flops / self.flops, moved / self.bandwidth)

    def __str__(self) -> str:
        return f"{self.flops / 1e9:,.0f} GFLOP/s and {self.bandwidth / 1e9:,.1f} GB/s"


def measure(device: cl.Device, peer_device: torch.device, dtype: str, tf32: bool) -> Roofline:
    """The arithmetic is the faster of bare float32 multiply-adds and a large product in `dtype`."""
    flops = max(_multiply_add_flops(device), _product_flops(peer_device, dtype, tf32))
    return Roofline(flops, bandwidth(peer_device))


@cache
def _multiply_add_flops(device: cl.Device) -> float:
    is_gpu = bool(device.type & cl.device_type.GPU)
    width = 1 if is_gpu else device.native_vector_width_float
    group, groups, steps = (256, 32, 1 << 12) if is_gpu else (1, 8, 1 << 18)
    items = group * groups * device.max_compute_units
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    lanes = f"float{width}" if width > 1 else "float"
    program = cl.Program(context, MULTIPLY_ADDS).build(f"-w -DLANES={lanes} -DCHAINS={CHAINS}")
    sink = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4 * width * items)
    kernel, times_ns = program.multiply_adds, []
    for _ in range(5):
        event = kernel(queue, (items,), (group,), sink, np.float32(0.5), np.int32(steps))
        event.wait()
        times_ns.append(event.profile.end - event.profile.start)
    return 2e9 * items * steps * CHAINS * width / min(times_ns)


@cache
def _product_flops(device: torch.device, dtype: str, tf32: bool) -> float:
    size = 8192 if device.type == "cuda" else 768
    torch.backends.cuda.matmul.allow_tf32 = tf32
    left, right = (peer.random(size * size, dtype, device).view(size, size) for _ in range(2))
    multiply = torch._int_mm if dtype == "int8" else torch.mm
    return 2e3 * size**3 / peer.best_ms(lambda: multiply(left, right.T), device, 2, 2)


class Copy:
    """Keeps its tensors, so that it can be timed again beside whatever it judges."""

    def __init__(self, device: torch.device) -> None:
        self.source = torch.ones(1 << (28 if device.type == "cuda" else 26), device=device)
        self.result = torch.zeros_like(self.source)

    def bandwidth(self, rounds: int = 3) -> float:
        # Arithmetic, because a plain copy may take a path that no kernel can.
        negate = partial(torch.neg, self.source, out=self.result)
        return 2e3 * self.source.nbytes / peer.best_ms(negate, self.source.device, rounds, 4)


@cache
def bandwidth(device: torch.device) -> float:
    return Copy(device).bandwidth()
