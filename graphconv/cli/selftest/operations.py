"""The kernels around the convolutions: maps, reductions, resampling, and the tuner's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import graphconv
from graphconv.cli.data import Array
from graphconv.cli.selftest.bench import Bench, Check, compare
from graphconv.kernels.check.low_rank import emit_comparison, emit_low_rank
from graphconv.kernels.common.dtypes import FLOAT32, INT32
from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.strided import dense
from graphconv.kernels.epilogue import NO_EPILOGUE
from graphconv.kernels.training.paired_sums import emit_paired_sums, rows_of, sums_of
from graphconv.kernels.training.taps import Taps, emit_taps
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.tuning.probe import make_probe

_SHAPE = (2, 5, 7, 12)
_ROUNDED = 1e-6
"""The limit for functions whose values on integers are not exact."""
_WIDTHS = [(0, 0), (0, 0), (2, 1), (3, 4)]
_INDICES = [4, 0, 0, 3]
_USER_KERNEL = """
kernel void users_own(global const float *x, global float *y, float by) {
    y[get_global_id(0)] = by * x[get_global_id(0)];
}
"""


def operation_checks() -> dict[str, Check]:
    def case(
        build: Callable[[graphconv.Graph, Any], Any],
        expected: Callable[[Array], Any],
        dtype: str = "float32",
        limit: float = 0.0,
    ) -> Check:
        return partial(_check, build, expected, dtype, limit)

    return {
        "map/broadcast": case(
            lambda g, x: g.relu(x[:, :, ::-1] * x[:, :, :1] + 1),
            lambda x: np.maximum(x[:, :, ::-1] * x[:, :, :1] + 1, 0),
            "float16",
        ),
        "map/functions": case(
            lambda g, x: g.gelu(x) + g.silu(x),
            lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2 + x / (1 + np.exp(-x)),
            limit=_ROUNDED,
        ),
        "map/take": case(lambda g, x: g.take(x, _INDICES, 1), lambda x: x.take(_INDICES, 1)),
        "map/pad": case(
            lambda g, x: g.pad(x, _WIDTHS, "reflect"), lambda x: np.pad(x, _WIDTHS, "reflect")
        ),
        "map/resize": case(lambda g, x: g.resize(x, (14, 12)), lambda x: x.repeat(2, 2)),
        "move/transpose": case(
            lambda g, x: g.transpose(x, (0, 2, 3, 1)), lambda x: x.transpose(0, 2, 3, 1)
        ),
        "reduce/bias-gradient": case(lambda g, x: g.backward_bias(x), lambda x: x.sum((0, 2, 3))),
        "reduce/argmax": case(lambda g, x: g.argmax(x, 3), lambda x: x.argmax(3)),
        "reduce/softmax": case(
            lambda g, x: g.softmax(x),
            lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
            limit=_ROUNDED,
        ),
        "reduce/layer-norm": case(
            lambda g, x: g.layer_norm(x, eps=0.5),
            lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5),
            limit=_ROUNDED,
        ),
        "reduce/group-norm": _group_norm,
        "reduce/max-pool": case(
            lambda g, x: g.max_pool(x, 3, stride=2),
            lambda x: sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5)),
        ),
        "graph/product-with-epilogue": case(
            lambda g, x: g.clip(x[..., :7] @ x + x, -9, 9),
            lambda x: np.clip(x[..., :7] @ x + x, -9, 9),
        ),
        "graph/excitation": _excitation,
        "graph/expansion": _expansion,
        "graph/users-kernel": case(_users_kernel, lambda x: 3 * x),
        "training/paired-sums": _paired_sums,
        "training/taps": _taps,
        "tuning/verdict": _verdict,
    }


async def _check(
    build: Callable[[graphconv.Graph, Any], Any],
    expected: Callable[[Array], Any],
    dtype: str,
    limit: float,
    bench: Bench,
) -> None:
    graph, x = graphconv.Graph(), bench.integers(_SHAPE, dtype)
    graph.output("y", build(graph, graph.input("x", _SHAPE, dtype)))
    plan = await bench.plan(graph)
    compare("y", (await plan(x))["y"], expected(x.astype(np.float64)), limit)


async def _group_norm(bench: Bench) -> None:
    """Channels last, and large enough for the kernels that take whole pixels."""
    graph, x = graphconv.Graph(), bench.integers((2, 64, 48, 48))
    graph.output("y", graph.group_norm(graph.input("x", x.shape), 8, eps=0.5, layout="NHWC"))
    groups = x.astype(np.float64).reshape(2, -1, 8, 6)
    centred = groups - groups.mean((1, 3), keepdims=True)
    expected = centred / np.sqrt(groups.var((1, 3), keepdims=True) + 0.5)
    compare("y", (await (await bench.plan(graph))(x))["y"], expected.reshape(x.shape), _ROUNDED)


async def _excitation(bench: Bench) -> None:
    """Squeeze-and-excitation. A mean of 32 cells is exact."""
    graph, x = graphconv.Graph(), bench.integers((2, 4, 8, 3))
    first, squeezing, exciting = map(bench.integers, ((16, 3), (4, 16), (16, 4)))
    image = _pointwise(graph, graph.input("x", x.shape), first)
    hidden = graph.relu(_pointwise(graph, graph.mean(image, (1, 2), keepdims=True), squeezing))
    graph.output("y", image * graph.clip(_pointwise(graph, hidden, exciting), -9, 9))
    cells = x @ first.T
    gates = np.maximum(cells.mean((1, 2), keepdims=True) @ squeezing.T, 0) @ exciting.T
    compare("y", (await (await bench.plan(graph))(x))["y"], cells * gates.clip(-9, 9))


async def _expansion(bench: Bench) -> None:
    """A 1x1 convolution and the depthwise one that follows it, which a CPU runs as one."""
    graph, x = graphconv.Graph(), bench.integers((2, 9, 11, 3))
    first, second = bench.integers((48, 3)), bench.integers((48, 3, 3, 1))
    wide = graph.relu(_pointwise(graph, graph.input("x", x.shape), first))
    graph.output("y", graph.forward(wide, graph.constant(second), groups=48, layout="NHWC"))
    windows = sliding_window_view(np.maximum(x @ first.T, 0), (3, 3), (1, 2))
    expected = (windows * second[..., 0]).sum((4, 5))
    compare("y", (await (await bench.plan(graph))(x))["y"], expected)


def _pointwise(graph: graphconv.Graph, x: graphconv.GraphTensor, w: Array) -> graphconv.GraphTensor:
    return graph.forward(x, graph.constant(w[:, None, None]), layout="NHWC")


def _users_kernel(graph: graphconv.Graph, x: graphconv.GraphTensor) -> graphconv.GraphTensor:
    return graph.kernel(
        _USER_KERNEL,
        "users_own",
        inputs=[x],
        outputs=[(x.shape, x.dtype)],
        global_size=(math.prod(x.shape),),
        scalars=[np.float32(3)],
    )[0]


async def _paired_sums(bench: Bench) -> None:
    tasks, x, cell = TaskGraph(), bench.integers(_SHAPE), Operand(0, FLOAT32)
    source = dense(tasks.tensor("x", _SHAPE, FLOAT32, Role.INPUT))
    sums = dense(tasks.tensor("sums", (2, 1, 1, 1, _SHAPE[3]), FLOAT32, Role.OUTPUT))
    terms, rows = (cell, apply("square", cell)), rows_of(sums, sums_of(FLOAT32))
    emit_paired_sums(tasks, "sums", _SHAPE, (0, 1, 2), terms, [source], rows, bench.target)
    results = await bench.plan_tasks(tasks, x=x)(x)
    compare("sums", results["sums"], np.stack([x, x * x]).sum((1, 2, 3), keepdims=True))


async def _taps(bench: Bench) -> None:
    tasks, x, shape = TaskGraph(), bench.integers(_SHAPE), (2, 4, 7, 12)
    source = dense(tasks.tensor("x", _SHAPE, FLOAT32, Role.INPUT))
    y = dense(tasks.tensor("y", shape, FLOAT32, Role.OUTPUT))
    neighbours = Taps.of(5, np.arange(4)[:, None] + np.arange(2))
    emit_taps(tasks, "taps", shape, {1: neighbours}, [source], y, bench.target)
    compare("y", (await bench.plan_tasks(tasks, x=x)(x))["y"], x[:, 1:] + x[:, :-1])


async def _verdict(bench: Bench) -> None:
    """`find` writes its operands on the device, and judges its results there."""
    problem = graphconv.Problem("forward", _SHAPE, (2, 5, 1, 1))
    pattern, writing, judging = make_probe(problem).operands["x"], TaskGraph(), TaskGraph()
    emit_low_rank(writing, writing.tensor("x", _SHAPE, FLOAT32, Role.OUTPUT), pattern, bench.target)
    x = (await bench.plan_tasks(writing)())["x"]
    judged = judging.tensor("x", _SHAPE, FLOAT32, Role.INPUT)
    differs = judging.tensor("differs", (1,), INT32, Role.OUTPUT)
    emit_comparison(judging, judged, pattern, differs, bench.target, epilogue=NO_EPILOGUE, slack=0)
    judge = bench.plan_tasks(judging, x=x)
    compare("differs", (await judge(x))["differs"], [0])
    x[1, 2, 3, 4] += 1
    compare("differs", np.minimum((await judge(x))["differs"], 1), [1])
