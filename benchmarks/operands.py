"""The same random numbers on both sides, made once: every layer's tensors are views of them."""

import math
from collections.abc import Sequence

import numpy as np
import peer
import pyopencl as cl
import pyopencl.array as cl_array
import torch

from graphconv import Problem


class Operands:
    def __init__(
        self, problems: Sequence[Problem], queue: cl.CommandQueue, device: torch.device
    ) -> None:
        self.queue = queue
        self.device = device
        self.result_dtype = problems[0].result[2]
        sizes: dict[str, int] = {}
        for problem in problems:
            for name, shape in peer.shapes(problem).items():
                sizes[name] = max(sizes.get(name, 0), math.prod(shape))
        # A whole number of the words that `poisoned_result` fills.
        largest = -(-max(sizes.values()) * self.result_dtype.itemsize // 4) * 4
        self.staging = torch.empty(largest, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self.result = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, largest)
        torch.manual_seed(0)
        dtypes = {"bias": self.result_dtype}
        self.theirs = {
            name: peer.random(size, dtypes.get(name, problems[0].dtype).name, device)
            for name, size in sizes.items()
        }
        self.ours = {name: self._upload(flat) for name, flat in self.theirs.items()}

    def for_us(self, problem: Problem) -> list[cl_array.Array]:
        return [
            cl_array.Array(self.queue, shape, dtype, data=self.ours[name])
            for name, (shape, dtype) in problem.operands.items()
        ]

    def for_peer(self, problem: Problem) -> dict[str, torch.Tensor]:
        return {
            name: peer.view(self.theirs[name], shape, problem.layout[0])
            for name, shape in peer.shapes(problem).items()
        }

    def poisoned_result(self, problem: Problem) -> cl_array.Array:
        """An `out` full of NaN, so that a cell that no kernel writes fails the check."""
        all_ones = np.uint32(0xFFFFFFFF)
        cl.enqueue_fill_buffer(self.queue, self.result, all_ones, 0, self.result.size).wait()
        return cl_array.Array(self.queue, problem.result[1], self.result_dtype, data=self.result)

    def to_peer(self, result: cl_array.Array, layout: str) -> torch.Tensor:
        staged = self.staging[: result.nbytes]
        cl.enqueue_copy(self.queue, staged.numpy(), result.base_data, src_offset=result.offset)
        flat = staged.view(getattr(torch, self.result_dtype.name)).to(self.device)
        return peer.view(flat, result.shape, layout)

    def _upload(self, flat: torch.Tensor) -> cl.Buffer:
        raw = flat.view(torch.uint8)
        staged = self.staging[: len(raw)].copy_(raw)
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, len(raw))
        cl.enqueue_copy(self.queue, buffer, staged.numpy())
        self.queue.finish()
        return buffer
