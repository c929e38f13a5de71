"""The kernels of the operations, in the CPU's form and the GPU's, against PyTorch and NumPy."""

import ml_dtypes
import numpy as np
import pytest
import torch

import graphconv
from graphconv.graph.lowering.lower import lower
from tests.support import serial
from tests.support.markers import long

both_forms = pytest.mark.parametrize("backend", ["cpu", "portable"])
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]

POOLS = [
    # channels-first shape, size, stride, padding
    ((2, 24, 9, 41), 3, 2, 1),
    ((1, 24, 5, 70), (2, 3), (1, 1), (0, 1)),
    ((2, 3, 100), 4, 3, 2),
    ((1, 9, 4, 5, 6), (2, 3, 2), None, (1, 0, 1)),
    ((3, 24, 7, 7), 7, None, 0),
    ((1, 24, 1, 1), 2, 5, 1),
    ((1, 1, 20000), 2, None, 0),
]


def run(backend, operation, *arrays, **overrides):
    graph = graphconv.Graph()
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    tensors = [graph.input(name, array.shape, array.dtype) for name, array in inputs.items()]
    graph.output("y", operation(graph, *tensors))
    target = serial.target(backend=backend, **overrides)
    return serial.run(lower(graph._flow(), target).tasks, inputs)["y"]


def values(shape, dtype="float32", seed=0):
    """Whole numbers, with a few of every special value."""
    rng = np.random.default_rng(seed)
    array = rng.integers(-100, 30, shape).astype(np.float32)
    special = rng.random(shape) < 0.004
    array[special] = rng.choice(SPECIAL, special.sum())
    return array.astype(dtype)


def assert_same(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))


def assert_pools_match(backend, kind, dtype, layout, cases, **overrides):
    last = layout == "NHWC"
    for shape, size, stride, padding in cases:
        x = values(shape, dtype)
        function = getattr(
            torch.nn.functional, f"{kind[:3].replace('ave', 'avg')}_pool{x.ndim - 2}d"
        )
        expected = function(torch.tensor(x.astype(np.float32)), size, stride or size, padding)

        def pool(graph, x, size=size, stride=stride, padding=padding):
            return getattr(graph, kind)(x, size, stride=stride, padding=padding, layout=layout)

        got = run(backend, pool, np.moveaxis(x, 1, -1) if last else x, **overrides)
        assert_same(np.moveaxis(got, -1, 1) if last else got, expected.numpy().astype(dtype))


@both_forms
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("kind", ["max_pool", "average_pool"])
def test_pools_match_pytorch(backend, layout, kind):
    assert_pools_match(backend, kind, "float32", layout, POOLS)


@both_forms
def test_pools_take_other_types_and_wide_indices(backend):
    assert_pools_match(backend, "average_pool", "float16", "NHWC", POOLS[:1])
    assert_pools_match(backend, "max_pool", ml_dtypes.bfloat16, "NHWC", POOLS[:1], offset_limit=9)
    x = np.full((1, 16, 40), -128, np.int8)
    assert_same(run(backend, lambda graph, x: graph.max_pool(x, 3, stride=1, padding=1), x), x)


def test_float16_vectors_need_only_an_elements_alignment():
    """With this kernel, PoCL makes an aligned load of a plain vload_half8."""
    assert_pools_match("cpu", "max_pool", "float16", "NCHW", [((1, 4, 4, 13), (4, 2), 1, (0, 1))])


@both_forms
def test_a_long_average_keeps_its_precision(backend):
    x = np.random.default_rng(0).random((1, 1, 1500, 1500), np.float32) + 1
    got = run(backend, lambda graph, x: graph.average_pool(x, 1500), x)
    assert got.item() == pytest.approx(x.mean(dtype=np.float64), rel=1e-6)


@both_forms
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_relu_and_its_gradient_match_pytorch(backend, dtype):
    dy, y = (values((3, 6007), dtype, seed) for seed in (1, 2))
    assert_same(run(backend, graphconv.Graph.relu, y), torch.tensor(y).relu().numpy())
    expected = torch.ops.aten.threshold_backward(torch.tensor(dy), torch.tensor(y), 0)
    assert_same(run(backend, graphconv.Graph.relu_backward, dy, y), expected.numpy())


@both_forms
def test_add_broadcasts(backend):
    whole = (2, 5, 3, 36)
    for left, right in [(whole, whole), ((5, 1, 1), whole), ((5, 1, 36), (2, 1, 3, 1)), ((), ())]:
        a, b = values(left, seed=1), values(right, seed=2)
        with np.errstate(invalid="ignore"):
            assert_same(run(backend, graphconv.Graph.add, a, b), a + b)


@both_forms
def test_cast_rounds_to_even_or_towards_zero(backend):
    x = np.resize(np.float32([2049, 2051, 70000, 1e-8, -2.75, 2.75, *SPECIAL]), 101)
    with np.errstate(over="ignore"):
        assert_same(run(backend, lambda g, x: g.cast(x, "float16"), x), x.astype(np.float16))
    x = x[np.isfinite(x)]
    assert_same(run(backend, lambda g, x: g.cast(x, "int32"), x), x.astype(np.int32))


@both_forms
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_takes_uneven_and_empty_pieces(backend, axis):
    pieces = [np.moveaxis(values((n, 4, 12), seed=n), 0, axis) for n in (3, 0, 8, 1)]
    got = run(backend, lambda graph, *tensors: graph.concat(tensors, axis), *pieces)
    assert_same(got, np.concatenate(pieces, axis))


@both_forms
def test_an_integer_sum_wraps_before_the_relu(backend):
    a = np.int8([100, -100, 3])
    got = run(backend, lambda graph, a: graph.relu(graph.add(a, a)), a)
    assert_same(got, np.int8([0, 56, 6]))


@pytest.mark.parametrize("options", [{"ceil_mode": True}, {"ceil_mode": True, "padding": 1}])
def test_pools_take_pytorchs_other_options(options):
    x, functional = values((2, 8, 8, 5)), torch.nn.functional
    for size, stride in ((3, 2), (2, 3)):
        got = run("cpu", lambda g, x: g.max_pool(x, size, stride=stride, dilation=2, **options), x)  # noqa: B023
        expected = functional.max_pool2d(torch.tensor(x), size, stride, dilation=2, **options)
        assert_same(got, expected.numpy())
        more = {"stride": stride, "count_include_pad": False, **options}
        got = run("cpu", lambda g, x: g.average_pool(x, size, **more), x)  # noqa: B023
        np.testing.assert_allclose(got, functional.avg_pool2d(torch.tensor(x), size, **more), 1e-6)


def test_a_window_far_larger_than_the_image_costs_nothing():
    graph, x = graphconv.Graph(), np.arange(8 * 49, dtype=np.float32).reshape(1, 8, 7, 7)
    graph.output("y", graph.average_pool(graph.input("x", x.shape), 1280, ceil_mode=True))
    tasks = lower(graph._flow(), serial.target(backend="cpu")).tasks
    assert max(tensor.nbytes for tensor in tasks.tensors.values()) == x.nbytes
    np.testing.assert_allclose(serial.run(tasks, {"x": x})["y"].ravel(), x[0].mean((1, 2)), 1e-6)


def _normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


FAR_FROM_ZERO = {
    "layer_norm": (lambda g, x: g.layer_norm(x, axis=(1, 2)), lambda x: _normalised(x, (1, 2))),
    "group_norm": (
        lambda g, x: g.group_norm(x, 2, layout="NHWC"),
        lambda x: _normalised(x.reshape(2, -1, 2, 12), (1, 3)).reshape(x.shape),
    ),
    "batch_norm": (
        lambda g, x: g.batch_norm(x, 1000, 3, 2, 1),
        lambda x: (x - 1000) * 2 / np.sqrt(3 + 1e-5) + 1,
    ),
    "softmax": (lambda g, x: g.softmax(x, 1), lambda x: torch.tensor(x).softmax(1).numpy()),
    "mean": (lambda g, x: g.mean(x, (0, 1)), lambda x: x.mean((0, 1))),
}


@pytest.mark.parametrize("name", FAR_FROM_ZERO)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("cpu", "float32"),
        *(
            pytest.param(*case, marks=long)
            for case in [("cpu", "float16"), ("portable", "float32")]
        ),
    ],
)
def test_a_large_mean_costs_no_precision(backend, dtype, name):
    x = (np.random.default_rng(0).standard_normal((2, 5000, 24)) + 1000).astype(dtype)
    operation, meaning = FAR_FROM_ZERO[name]
    got, expected = run(backend, operation, x), meaning(x.astype(np.float64))
    assert np.abs(got - expected).max() <= 4 * np.finfo(dtype).eps * np.abs(expected).max()


def test_casts_round_and_integers_wrap_inside_one_kernel():
    x = np.float32([2049, 2051, 100.5, -100.5])

    def chain(graph, x):
        rounded = graph.cast(graph.cast(x, "float16"), "float32")
        return rounded + graph.cast(graph.cast(graph.cast(x, "int32"), "int8") * 2, "float32")

    assert_same(run("cpu", chain, x), np.float32([2050, 2058, 44.5, -44.5]))


def test_argmax_sees_the_ties_that_rounding_makes():
    a, b = np.array([2048, 2048], "float16"), np.array([0, 0.5], "float16")
    assert run("cpu", lambda graph, a, b: graph.argmax(a + b, 0), a, b) == 0


def test_a_lone_power_of_a_half_is_a_square_root_too():
    x = np.array([-np.inf, 4, -1], "float32")
    np.testing.assert_array_equal(run("cpu", lambda graph, x: x**0.5, x), [np.nan, 2, np.nan])


def test_any_byte_but_zero_is_true():
    mask, plain = np.uint8([1, 0, 2, 255] * 9).view(bool), np.array([True, False, True, True] * 9)
    assert_same(run(None, lambda g, x: g.cast(x, "float32"), mask), plain.astype("float32"))
    assert_same(run(None, lambda g, x, y: g.equal(x, y), mask, plain), np.full(36, True))
    assert_same(run(None, lambda g, x: g.sum(x), mask), plain.sum())
