"""Products and fused blocks on the device."""

import itertools

import numpy as np
import pytest

import graphconv
from graphconv.graph.lowering.lower import NO_PASSES, lower
from graphconv.kernels.common.target import Target
from graphconv.problem.reference import reference
from tests.graph import blocks, simulation
from tests.support.devices import AVX2_CPU
from tests.support.markers import long
from tests.support.runtimes import integers

BACKENDS = [
    (None, "float32"),
    *(pytest.param(name, "float16", marks=long) for name in ("portable", "mma", "wgmma")),
]


def flipped(graph, x):
    return graph.transpose(x, (0, 2, 1))


def assert_products(backend, dtype, cases):
    graph, inputs, expected = graphconv.Graph(), {}, {}

    def operand(array, by_columns):
        stored = (array.swapaxes(1, 2) if by_columns else array).astype(dtype, order="C")
        inputs[name := f"x{len(inputs)}"] = stored
        tensor = graph.input(name, stored.shape, dtype)
        return flipped(graph, tensor) if by_columns else tensor

    for number, ((count, rows, terms, columns), flips) in enumerate(cases):
        a, b = integers((count, rows, terms), number), integers((count, terms, columns), 99)
        product = operand(a, flips[0]) @ operand(b, flips[1])
        graph.output(f"y{number}", flipped(graph, product) if flips[2] else product)
        expected[f"y{number}"] = (a @ b).swapaxes(1, 2) if flips[2] else a @ b
    with graphconv.Runtime(backend=backend):
        plan = graphconv.sync.plan(graph)
        np.testing.assert_equal(plan(**inputs), expected)
    return plan


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("count", [1, 3])
def test_matrices_are_used_as_they_lie(backend, dtype, count):
    flips = [(False, False, False), (False, True, False), (True, False, True)]
    plan = assert_products(backend, dtype, [((count, 24, 32, 40), each) for each in flips])
    assert not [name for name in plan.graph if not name.startswith("matmul")]


@long
@pytest.mark.parametrize("backend", [None, "portable"])
def test_products_of_odd_and_unit_sizes(backend):
    sizes = itertools.product((1, 2), (1, 7), (1, 5), (1, 9))
    flips = itertools.cycle(itertools.product((False, True), repeat=3))
    assert_products(backend, "float32", list(zip(sizes, flips, strict=False)))


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_attention_reads_its_heads_in_place(backend, dtype):
    tokens, mask = integers((1, 24, 3, 4, 16)), integers((24, 24), 1)

    def attention(m, tokens, mask):
        q, k, v = (m.transpose(tokens[:, :, part], (0, 2, 1, 3)) for part in range(3))
        return m.clip(q @ m.transpose(k, (0, 1, 3, 2)) + mask, -2, 2) @ v

    graph = graphconv.Graph()
    graph.output(
        "y",
        attention(graph, graph.input("x", tokens.shape, dtype), graph.constant(mask.astype(dtype))),
    )
    with graphconv.Runtime(backend=backend):
        plan = graphconv.sync.plan(graph)
        np.testing.assert_array_equal(plan(tokens.astype(dtype))["y"], attention(np, tokens, mask))
    assert [plan.graph.nodes[name]["kind"] for name in plan.graph] == ["gemm", "gemm"]


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=long)])
def test_convolutions_read_and_write_slices_of_a_concatenation(backend, dtype, layout):
    axis, options = (1 if layout == "NCHW" else 3), {"padding": 1, "layout": layout}
    graph, x = graphconv.Graph(), integers((2, 16, 4, 16))
    h, expected = graph.input("x", x.shape, dtype), x
    for seed, groups in enumerate((1, 1, 48)):
        shape = [48 if groups > 1 else 16, 3, 3, 3]
        shape[axis] = h.shape[axis] // groups
        w = integers(shape, seed) * (
            np.random.default_rng(seed).random(shape) < 4 / np.prod(shape[1:])
        )
        problem = graphconv.Problem("forward", h.shape, w.shape, groups=groups, **options)
        y = graph.forward(h, graph.constant(w.astype(dtype)), groups=groups, **options)
        h = graph.concat([h, graph.relu(y)], axis)
        expected = np.concatenate([expected, np.maximum(reference(problem, expected, w), 0)], axis)
    graph.output("y", h)
    with graphconv.Runtime(backend=backend):
        np.testing.assert_array_equal(graphconv.sync.plan(graph)(x.astype(dtype))["y"], expected)


@pytest.mark.parametrize(
    "block",
    [
        blocks.hard_swish_layer,
        *(pytest.param(b, marks=long) for b in (blocks.inverted_residual, blocks.convnext)),
    ],
)
async def test_a_fused_block_equals_its_operations_in_float64(runtime, monkeypatch, block):
    x = np.random.default_rng(0).standard_normal((2, 9, 7, 24), np.float32)

    def built(dtype):
        graph, rng = graphconv.Graph(), np.random.default_rng(1)

        def weights(*shape):
            cells = rng.standard_normal(shape) / 8 if shape[1:] else rng.random(shape) + 0.5
            return graph.constant(cells.astype(np.float32).astype(dtype))

        graph.output("y", block(graph, graph.input("x", x.shape, dtype), weights))
        return graph

    got = (await (await graphconv.plan(built("float32"), runtime=runtime))(x))["y"]
    simulation.simulate_kernels(monkeypatch)
    unfused = lower(built("float64")._flow(), Target(AVX2_CPU), passes=NO_PASSES)
    expected = simulation.run(unfused, {"x": x.astype(np.float64)})["y"]
    assert np.abs(got - expected).max() < 2e-6 * np.abs(expected).max()
