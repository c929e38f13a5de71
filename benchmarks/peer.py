"""PyTorch's side: its time, and its float64 result as the judge of ours."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch

from graphconv import Problem
from graphconv.problem.accuracy import Deviation

Tensors = Mapping[str, torch.Tensor]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        library = f"cuDNN {torch.backends.cudnn.version()}"
        return f"PyTorch {torch.__version__} with {library} on {torch.cuda.get_device_name(device)}"
    return f"PyTorch {torch.__version__} with oneDNN on {torch.get_num_threads()} threads"


def shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """Of every tensor that either side reads. PyTorch's gradients take x, w and dy alike."""
    every = {"x": problem.input_shape, "w": problem.weight_shape, "dy": problem.output_shape}
    return every | {name: shape for name, (shape, _) in problem.operands.items()}


def random(size: int, dtype: str, device: torch.device) -> torch.Tensor:
    """Normal values, or integers in int8's range. Zeros would let some devices run faster."""
    if dtype.startswith("int"):
        return torch.randint(-128, 128, (size,), dtype=getattr(torch, dtype), device=device)
    return torch.randn(size, dtype=getattr(torch, dtype), device=device)


def view(flat: torch.Tensor, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    """The start of `flat` as a tensor in `layout`, with its axes in PyTorch's order."""
    tensor = flat[: math.prod(shape)].view(shape)
    return tensor.movedim(-1, 1) if layout == "NHWC" and len(shape) > 1 else tensor


def convolve(problem: Problem, tensors: Tensors) -> torch.Tensor:
    """A 1D problem runs as 2D, where PyTorch takes channels last without transposing them."""
    if problem.rank > 1:
        return _convolve(problem, tensors, 0)
    images = {name: t if name == "bias" else t.unsqueeze(2) for name, t in tensors.items()}
    return _convolve(problem, images, 1).squeeze(2)


def _convolve(problem: Problem, tensors: Tensors, added_axes: int) -> torch.Tensor:
    x, w, dy = tensors["x"], tensors["w"], tensors["dy"]
    zeros, ones = [0] * added_axes, [1] * added_axes
    geometry = (
        [*ones, *problem.stride],
        [*zeros, *(before for before, _ in problem.padding)],
        [*ones, *problem.dilation],
        problem.transposed,
        [*zeros, *problem.output_padding],
        problem.groups,
    )
    if problem.direction == "forward":
        y = torch.ops.aten.convolution(x, w, tensors.get("bias"), *geometry)
        return getattr(torch.nn.functional, problem.activation)(y) if problem.activation else y
    wanted = [problem.direction == "backward_data", problem.direction == "backward_weights", False]
    gradients = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)
    return gradients[wanted.index(True)]


def deviation(problem: Problem, tensors: Tensors, result: torch.Tensor) -> Deviation:
    """The measure of graphconv.problem.accuracy, taken where the tensors are."""
    torch.backends.cudnn.benchmark = False
    exact = {name: tensor.double().contiguous() for name, tensor in tensors.items()}
    expected, got = convolve(problem, exact), result.double()
    errors = (got - expected).abs_().flatten()
    if not errors.isfinite().all():
        return Deviation(math.inf, math.inf, ())
    magnitude = max(got.abs().max().item(), expected.abs().max().item())
    index = tuple(map(int, np.unravel_index(errors.argmax().item(), tuple(expected.shape))))
    worst = errors.max().item()
    return Deviation(errors.square_().mean().sqrt().item() / magnitude, worst / magnitude, index)


def time_ms(problem: Problem, tensors: Tensors, *, tf32: bool, rounds: int, repeats: int) -> float:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    return best_ms(lambda: convolve(problem, tensors), tensors["x"].device, rounds, repeats)


def best_ms(call: Callable[[], object], device: torch.device, rounds: int, repeats: int) -> float:
    """The best of `rounds`: of one call on the CPU, of a replay of `repeats` calls on a GPU."""
    if device.type == "cuda":
        return graph_replay_ms(call, rounds, repeats)
    call()
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def graph_replay_ms(call: Callable[[], object], rounds: int, repeats: int) -> float:
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    times = []
    # Not `torch.cuda.graph`, which may collect garbage first: that outlasts the measurement.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # cuDNN chooses its algorithm here
            call()
        torch.cuda.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
        for _ in range(rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    del graph
    torch.cuda.empty_cache()  # OpenCL cannot reclaim what PyTorch keeps
    return min(times) / repeats
