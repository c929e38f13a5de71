"""Small graphs that between them hold every kernel. Odd sizes leave every tile partly empty.

Run under Oclgrind, this module executes one workload, with a buffer of the exact size per tensor.
"""

import re
import sys
from dataclasses import replace
from functools import partial

import numpy as np

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.kernels.check.low_rank import emit_comparison, emit_low_rank
from graphconv.kernels.common.dtypes import INT32
from graphconv.kernels.common.expression import Operand
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import dense
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import NO_EPILOGUE
from graphconv.kernels.training.paired_sums import emit_paired_sums, rows_of, sums_of
from graphconv.kernels.training.taps import Taps, emit_taps
from graphconv.scheduler.plan.tasks import Node, Role, TaskGraph
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request, solver_named
from graphconv.solvers.config import parse_solver_config
from graphconv.tuning.probe import make_probe
from tests.graph.test_blocks import exact_channels_first, exact_excitation, exact_expansion
from tests.solvers.test_epilogue import assert_gated
from tests.support import runtimes, serial
from tests.support.convolutions import (
    assert_right,
    bias_gradient_tasks,
    integer_operands,
    make_problem,
)
from tests.support.devices import AVX2_CPU

SMALL_LOCAL_BYTES = 32 * 1024
"""The least that OpenCL promises."""
HOPPER_LOCAL_BYTES = 256 * 1024
DIRECTIONS = ("forward", "backward_data", "backward_weights")


def local_bytes(backend):
    return SMALL_LOCAL_BYTES if backend in ("cpu", "portable") else HOPPER_LOCAL_BYTES


def target_for(backend):
    device = replace(AVX2_CPU, local_bytes=local_bytes(backend), max_work_group_size=1024)
    return Target(device, backend=backend)


def convolution(target, solver, *sizes, allow=(), config=None, **options):
    problem = make_problem(*sizes, **options)
    if config:
        found = choose(problem, target, solver=solver).solution
        solver = replace(found, config=config(found.config))
    choice = choose(problem, target, solver=solver, allow=allow)
    operands = integer_operands(problem, np.random.default_rng(0))
    return choice.tasks, partial(assert_right, problem, choice, operands)


def fully_written(tasks):
    def check():
        inputs = [t for t in tasks.tensors.values() if t.role is Role.INPUT]
        arrays = {t.name: runtimes.integers(t.shape, dtype=t.dtype) for t in inputs}
        for name, result in serial.run(tasks, arrays).items():
            assert np.isfinite(result).all(), f"{name} has cells that no node wrote"

    return tasks, check


def split(atomic):
    return lambda text: text.replace("splits=1,atomic=0", f"splits=2,atomic={atomic}")


def gemms(target):
    run = partial(convolution, target, "implicit_gemm")
    yield run("forward", 2, 3, 5, (5, 4), (3, 2), padding=1, bias=True, activation="relu")
    yield run("backward_data", 1, 6, 4, (7,), (3,), "float16", stride=2, groups=2, layout="NHWC")
    yield run("backward_weights", 2, 4, 8, (3, 3, 4), (2, 1, 2), "bfloat16", config=split(0))
    yield run("backward_weights", 2, 4, 8, (19,), (2,), layout="NHWC", config=split(1))
    yield run("forward", 1, 5, 3, (3, 3), (1, 1), "int8", layout="NHWC")
    yield from weight_sum(target)
    yield from chain(target)


def chain(target):
    problem = make_problem("forward", 2, 3, 9, (3, 4), (2, 1), layout="NHWC", activation="relu6")
    choice = choose(problem, target, solver="implicit_gemm")
    yield choice.tasks, partial(assert_gated, problem, choice, target, np.random.default_rng(0))


def weight_sum(target):
    problem = make_problem("backward_weights", 3, 2, 1, (5, 4), (2, 1), "float16", padding=1)
    request, config = make_request(problem, target, (), 0), parse_solver_config("direct=1")
    choice = build(request, solver_named("implicit_gemm"), config)
    operands = integer_operands(problem, np.random.default_rng(0))
    yield choice.tasks, partial(assert_right, problem, choice, operands)


def small_groups(target):
    run = partial(convolution, target, "implicit_gemm", groups=9, padding=1, layout="NHWC")
    blocks = "backend=cpu,columns=4,depth=12,groups=9,rows="
    yield run("forward", 1, 36, 36, (3, 5), (2, 2), bias=True, config=lambda _: f"{blocks}13")
    yield run("backward_weights", 1, 36, 36, (3, 5), (2, 2), config=lambda _: f"{blocks}16")


def panels(target):
    target = replace(target, emulates_dot_products=True)
    blocks = "backend=cpu,rows=9,columns=16,depth=24,panels=1"
    run = partial(convolution, target, "implicit_gemm", padding=1, config=lambda _: blocks)
    yield run("forward", 1, 17, 19, (3, 3), (2, 2), layout="NHWC", bias=True)
    yield run("backward_data", 1, 9, 3, (7,), (3,), layout="NHWC", stride=2)
    yield run("forward", 1, 12, 9, (7,), (3,), "int8", layout="NHWC")


def gradients_in_place(target):
    run = partial(convolution, target, "implicit_gemm", "backward_weights", padding=1)
    blocks = "backend=cpu,rows=19,columns=16,depth=7,in_place=1"
    yield run(1, 9, 11, (3, 4), (2, 2), layout="NHWC", config=lambda _: blocks)
    yield run(2, 3, 9, (5, 3), (2, 2), stride=2, config=lambda _: f"{blocks},splits=2")
    yield run(1, 9, 3, (9,), (3,), layout="NHWC", config=lambda _: f"{blocks},transposed=1")


def dot_products(target):
    run = partial(convolution, replace(target, emulates_dot_products=True), "implicit_gemm")
    for dtype in ("bfloat16", "int8"):
        yield run("forward", 1, 12, 9, (7,), (3,), dtype, padding=1, layout="NHWC")


def wide_vectors(target):
    target = replace(target, device=replace(target.device, vector_width=16))
    run = partial(convolution, target, layout="NHWC")
    blocks = "backend=cpu,rows=12,columns=64,depth=16"
    for features in (47, 67):  # tiles of three vectors, and of four and one
        sizes = (1, 5, features, (3, 3), (2, 1))
        yield run("implicit_gemm", "forward", *sizes, bias=True, config=lambda _: blocks)
    for direction in DIRECTIONS:
        yield run("depthwise", direction, 1, 19, 19, (4, 5), (3, 3), groups=19, padding=1)
    yield run("winograd", "forward", 1, 17, 19, (4, 4), (3, 3))


def tensor_cores(target):
    dtype = "float32" if "tf32" in target.backend else "float16"
    run = partial(convolution, target, "implicit_gemm", layout="NHWC", padding=1, allow="tf32")
    for direction in DIRECTIONS:
        yield run(direction, 1, 8, 8, (5,), (2,), dtype)
    if target.backend == "wgmma":
        yield run("forward", 1, 4, 5, (5,), (2,), "float32")
        merged = "backend=wgmma,splits=2,rows=64,columns=32,consumers=1,resident=2,merges=1"
        yield run("forward", 1, 12, 8, (5,), (2,), dtype, bias=True, config=lambda _: merged)
        yield run("forward", 1, 8, 5, (5,), (2,), dtype)
    if target.backend in ("mma", "wgmma"):
        yield run("forward", 1, 16, 5, (5,), (2,), "int8", bias=True)


def float32_pieces(target):
    run = partial(convolution, target, "implicit_gemm", padding=1, stride=2)
    yield run("backward_data", 1, 5, 3, (7,), (3,))
    yield run("backward_weights", 2, 3, 5, (9,), (2,), config=split(0))
    problem = make_problem("forward", 1, 4, 6, (5,), (2,), layout="NHWC", bias=True)
    choice = choose(problem, target, solver="implicit_gemm")
    operands = integer_operands(problem, np.random.default_rng(0))
    operands["x"] *= 2**120  # too large for pieces
    operands["w"] *= 2**-120
    yield choice.tasks, partial(assert_right, problem, choice, operands)


def patches(target):
    def small(text):
        return re.sub(r"workers=\d+,warp_groups=\d+", "workers=2,warp_groups=1", text)

    run = partial(convolution, target, "implicit_gemm", padding=1, config=small)
    yield run("forward", 1, 3, 5, (5, 7), (3, 2), "float16", stride=2, bias=True)
    yield run("forward", 1, 8, 24, (9,), (3,), "float16", layout="NHWC", bias=True)
    yield run("backward_data", 1, 16, 16, (9,), (3,), "float16", stride=2, groups=2, layout="NHWC")
    yield run("backward_weights", 2, 3, 8, (5, 3), (2, 2), "bfloat16", layout="NHWC")


def packing(target):
    run = partial(convolution, target, "implicit_gemm_nhwc", "forward", padding=1, layout="NHWC")
    yield run(1, 3, 8, (3, 5), (2, 2), "float16", config=lambda _: "pad=8,unfold=8")
    tasks, check = run(1, 8, 8, (3, 5), (2, 2), "float16", groups=2, config=lambda _: "join=2")
    # Without the GEMM every cell is NaN, so all of them are computed again.
    tasks.nodes = {name: node for name, node in tasks.nodes.items() if node.kind != "gemm"}
    yield tasks, check


def rearrangements(target):
    run = partial(convolution, target)
    yield run("implicit_gemm_nhwc", "forward", 1, 9, 11, (5, 7), (1, 2), "float16")
    yield run("implicit_gemm_nhwc", "forward", 1, 28, 28, (3, 7), (1, 1))
    yield run("implicit_gemm_nhwc", "forward", 1, 17, 18, (3, 6), (1, 1), "float16")
    yield run("gemm_col2im", "backward_data", 1, 3, 2, (3, 6), (1, 1), stride=2)
    yield run("gemm_1x1_strided", "backward_data", 2, 3, 5, (5, 4), (1, 1), stride=2)
    for layout in ("NCHW", "NHWC"):
        options = {"stride": 2, "padding": 1, "layout": layout}
        yield run("gemm_im2col", "forward", 2, 3, 2, (5, 6), (3, 2), **options)
        yield run("gemm_col2im", "backward_data", 2, 3, 2, (5, 6), (3, 2), **options)
        yield fully_written(bias_gradient_tasks((3, 5, 7, 9), "float32", layout, target))


def depthwise(target):
    for layout, stride in (("NCHW", 1), ("NHWC", 2)):
        options = {"groups": 11, "padding": 1, "stride": stride, "layout": layout}
        for direction in DIRECTIONS:
            yield convolution(target, "depthwise", direction, 2, 11, 11, (5, 9), (3, 3), **options)
    run = partial(convolution, target, "depthwise", groups=4, padding=3, layout="NHWC")
    yield run("backward_weights", 1, 4, 4, (5, 6), (7, 7), "float16")
    yield run("forward", 1, 4, 8, (2, 14), (2, 18), "float16", bias=True)
    yield run("backward_data", 1, 4, 4, (4, 7), (2, 9), stride=3)


def depthwise_strips(target):
    options = {"groups": 8, "padding": 2, "layout": "NHWC", "config": lambda _: "mma=1"}
    for direction, stride in zip(DIRECTIONS, (1, 2, 2), strict=True):
        sizes = direction, 1, 8, 8, (2, 5), (5, 5), "float16"
        yield convolution(target, "depthwise", *sizes, stride=stride, **options)


def few_channels(target):
    run = partial(convolution, target, "direct", padding=1, stride=2)
    for direction, layout in zip(DIRECTIONS, ("NCHW", "NHWC", "NCHW"), strict=True):
        yield run(direction, 1, 3, 5, (21, 9), (3, 3), layout=layout, bias=direction == "forward")


def winograd(target):
    run = partial(convolution, target, padding=1)
    yield run("winograd", "forward", 1, 3, 5, (5, 7), (3, 3), bias=True)
    yield run("winograd", "backward_data", 1, 9, 3, (5, 3), (3, 3), layout="NHWC")
    yield run("winograd_wrw_f3x2", "backward_weights", 1, 3, 2, (5, 7), (3, 3), stride=2)


def graph_operations(target):
    graph = graphconv.Graph()
    x = graph.input("x", (2, 5, 7, 9))
    graph.output("max", graph.max_pool(x, 3, stride=2, padding=1))
    graph.output("mean", graph.average_pool(x, 2, padding=1, layout="NHWC"))
    graph.output("joined", graph.cast(graph.concat([x, graph.relu(graph.add(x, x))], 1), "float16"))
    graph.output("gradient", graph.relu_backward(x, x))
    yield fully_written(lower(graph._flow(), target).tasks)


def tensor_operations(target):
    graph = graphconv.Graph()
    x, rows = graph.input("x", (1, 3, 5, 12), "float16"), graph.input("rows", (3, 19))
    odd = graph.input("odd", (7, 37), "float16")  # ends within a packet
    results = [
        graph.gelu(x[:, :, ::-1] * x[:, :, :1]),
        graph.sum(rows, 1),
        graph.argmax(x, 1),
        graph.softmax(rows, 1),
        graph.softmax(odd, 1),
        graph.softmax(odd + odd[:, :1], 1) * odd,
        graph.mean(odd, 1),
        graph.argmax(x, 3),
        graph.sum(graph.input("wide", (3, 67)), 0),
        graph.group_norm(x, 3, None, None),
        graph.take(rows, graph.input("indices", (30,), "int64") * 3, 0),
        graph.pad(rows, [(4, 1), (2, 3)], "reflect"),
        graph.resize(x, (7, 24), mode="linear"),
        graph.resize(x, (3, 5), mode="nearest"),
        graph.average_pool(x, 3, stride=1, padding=1),
    ]
    for i, result in enumerate(results):
        graph.output(f"result{i}", result)
    yield fully_written(lower(graph._flow(), target).tasks)


def windows(target):
    """As on NVIDIA, where 16-bit rows are read in words, and with walks of several rows."""
    device = replace(target.device, compute_units=1, compute_capability=(7, 0))
    graph = graphconv.Graph()
    x, last = graph.input("x", (1, 2, 3, 130), "float16"), graph.input("last", (1, 5, 9, 8))
    results = [
        graph.resize(x, (33, 264), mode="linear"),
        graph.resize(last, (7, 23), mode="cubic", layout="NHWC"),
        graph.average_pool(last, 3, stride=1, padding=1, layout="NHWC"),
        graph.max_pool(last, 3, stride=2, padding=1),
    ]
    for i, result in enumerate(results):
        graph.output(f"result{i}", result)
    yield fully_written(lower(graph._flow(), replace(target, device=device)).tasks)


def group_norms(target):
    """Hopper's kernel needs rows that are too long for a work-group's registers."""
    if target.backend == "wgmma":
        target = replace(target, device=replace(target.device, compute_units=4))
    graph, shape = graphconv.Graph(), (2, 5, 7, 48) if target.backend == "cpu" else (1, 37, 41, 12)
    x, scale = graph.input("x", shape), graph.input("scale", shape[-1:])
    graph.output("y", graph.group_norm(x, shape[-1] // 6, scale, None, layout="NHWC"))
    yield fully_written(lower(graph._flow(), target).tasks)


def training(target):
    tasks, shape, dtype = TaskGraph(), (2, 5, 7, 8), np.dtype("float32")
    x, y, dx, sums = (
        dense(tasks.tensor(name, each, dtype, Role.INPUT if name == "x" else Role.OUTPUT))
        for name, each in {"x": shape, "y": (2, 3, 7, 8), "dx": shape, "s": (2, 1, 1, 1, 8)}.items()
    )
    cell, positions = Operand(0, dtype), dense(tasks.temporary("positions", (2, 3, 7, 8), INT32))
    rows = rows_of(sums, sums_of(dtype))
    emit_paired_sums(tasks, "moments", shape, (0, 1, 2), [cell], [x], rows, target)
    table = Taps.of(5, np.arange(3)[:, None] * 2 + np.arange(-1, 2))
    emit_taps(tasks, "blend", y.tensor.shape, {1: table}, [x], y, target)
    emit_taps(tasks, "choose", y.tensor.shape, {1: table}, [x], positions, target, mode="choose")
    emit_taps(
        tasks, "route", shape, {1: table.transposed}, [y, positions], dx, target, mode="route"
    )
    yield fully_written(tasks)


def blocks(target):
    yield exact_excitation(target, (2, 3, 5, 88), 3, residual=True)
    if target.backend == "cpu":
        yield exact_expansion(target, (1, 9, 5, 3), 29, stride=2)
        yield exact_channels_first(target, (1, 3, 5, 19), 3, stride=2, padding=1)


def measuring(target):
    problem, tasks = make_problem("forward", 3, 5, 2, (7, 9), (1, 1), "float16"), TaskGraph()
    pattern = make_probe(problem).operands["x"]
    x = tasks.temporary("x", *problem.operands["x"])
    differs = tasks.tensor("differs", (1,), INT32, Role.OUTPUT)
    emit_low_rank(tasks, x, pattern, target)
    del tasks.tensors["x_left"], tasks.tensors["x_right"]  # the comparison adds them again
    emit_comparison(tasks, x, pattern, differs, target, epilogue=NO_EPILOGUE, slack=0)
    yield tasks, lambda: np.testing.assert_array_equal(serial.run(tasks, {})["differs"], [0])

    tasks, arguments = TaskGraph(), (None, np.uint32(1), np.uint32(9))
    tasks.add(Node("delay", "delay", program("check/delay.cl"), "delay", arguments, (1,), (1,)))
    yield fully_written(tasks)


EVERYWHERE = (gemms, rearrangements, depthwise, winograd, graph_operations, tensor_operations)
WORKLOADS = {
    f"{backend}-{family.__name__}": partial(family, target_for(backend))
    for backends, families in (
        (("cpu", "portable"), EVERYWHERE),
        (("cpu", "portable"), (windows, training, blocks)),
        (("cpu",), (measuring, small_groups, few_channels, dot_products, wide_vectors)),
        (("cpu",), (panels, gradients_in_place)),
        (("cpu", "wgmma"), (group_norms,)),
        (("mma",), (packing, depthwise_strips)),
        (("wgmma_f32",), (float32_pieces,)),
        (("wgmma_patch",), (patches,)),
        (("mma", "wgmma", "wgmma_tf32"), (tensor_cores,)),
    )
    for backend in backends
    for family in families
}


def use_exact_buffers():
    """Oclgrind misses an overrun that lands on guard bytes."""
    assert serial.queue().device.platform.name == "Oclgrind"
    serial.GUARD_BYTES = 0


if __name__ == "__main__":
    use_exact_buffers()
    for _, check in WORKLOADS[sys.argv[1]]():
        check()
