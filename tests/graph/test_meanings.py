"""The corners of each method's meaning, against NumPy. The kernels are simulated."""

import numpy as np
import pytest

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.kernels.common.target import Target
from tests.graph import simulation
from tests.support.devices import AVX2_CPU
from tests.support.runtimes import integers

X = integers((2, 3, 4, 5))


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    simulation.simulate_kernels(monkeypatch)


def assert_as_in_numpy(function, *arrays):
    """`function` takes a graph and its tensors, or NumPy and arrays."""
    graph, inputs = graphconv.Graph(), {f"x{i}": array for i, array in enumerate(arrays)}
    tensors = [graph.input(name, array.shape, array.dtype) for name, array in inputs.items()]
    graph.output("y", function(graph, *tensors))
    got, expected = (
        simulation.run(lower(graph._flow(), Target(AVX2_CPU)), inputs)["y"],
        function(np, *arrays),
    )
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "index",
    [
        *(1, -1, None, ..., (), np.int64(1), (0, 1, 2, 3), (None, 0, None), (..., None, 1)),
        *np.s_[:, ::-1, 5:0:-2, 1:1, -9:9, 7:, :-9:-1],
        np.s_[:, :2, ::2],
        np.s_[1, ..., 3::-2],
    ],
    ids=str,
)
def test_slicing(index):
    assert_as_in_numpy(lambda _, x: x[index], X)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: (1 - x) * -x / 4 + 2**x + x**2 + x**3 + 8 / (x * x + x * x * 0 + 1) * 0,
        lambda _, x: np.float32(2) * x - np.float32(1),
        lambda m, x: m.where(x, x, 7) + m.clip(x, None, 1) + m.clip(x, -1, None) + m.clip(x, 1, 0),
        lambda m, x: m.sum(x) + m.max(x, ()) + m.min(x, (-1, 0), keepdims=True),
        lambda m, x: m.sum(m.less(x, 0), 1) + m.argmax(x, 1) + m.argmax(x),
        lambda m, x: m.argmax(x, None, keepdims=True),
        lambda m, x: m.sum(x[:, :0], 1) + m.prod(x[:, :0], 1),
        lambda m, x: m.sum(x[:, :0], 0),
        lambda m, x: m.transpose(x),
        lambda m, x: m.reshape(m.transpose(x[0, 0, 0, 0]), (1, -1)),
        lambda m, x: m.split(x, [1, 9, -2], -1)[3] + m.split(x, 2)[1][..., :2],
        lambda m, x: m.take(x, [[7, -1]]) + m.take(x, 119),
        lambda m, x: m.take(x, -2, 1),
        lambda m, x: m.take(x, np.zeros(0, int), 2),
        lambda m, x: m.take_along_axis(x, np.array([[[[4, 0]]] * 3]), 3),
        lambda m, x: m.pad(x, 1) + m.pad(x, (2, 0), "wrap"),
        lambda m, x: m.pad(x[:, :0], 1),
        lambda m, x: m.broadcast_to(x[:, :1], (2, 2, 7, 4, 5)),
        lambda m, x: m.full((2, 3), 5, "int8"),
    ],
)
def test_methods_and_operators(function):
    assert_as_in_numpy(function, X)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32", "bool"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        *(((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4, 5))),
        *(((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((3, 4), (1, 1, 4, 5))),
        *(((3, 0), (0, 5)), ((0, 4), (4, 5))),
    ],
    ids=str,
)
def test_matmul(left, right, dtype):
    a, b = ((50 * integers(shape, seed)).astype(dtype) for seed, shape in enumerate((left, right)))
    assert_as_in_numpy(lambda _, a, b: a @ b, a, b)
