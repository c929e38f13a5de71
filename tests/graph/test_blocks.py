"""Runs of layers that have a kernel of their own."""

from dataclasses import replace

import numpy as np
import pytest

import graphconv
from graphconv.graph.lowering.lower import Passes, lower
from graphconv.kernels.common.strided import gpu_style
from graphconv.kernels.common.target import Target
from graphconv.problem.reference import reference
from tests.graph import simulation
from tests.support import serial
from tests.support.devices import AVX2_CPU, H100
from tests.support.markers import long
from tests.support.runtimes import integers

LAST = {"layout": "NHWC"}
ONLY_KERNELS = Passes(constants=False)


def excitation(shape, units, dtype="float32", *, linear=False, residual=False, change=None):
    """A graph, its inputs and its result. Every value is a small integer, the means too."""
    rng, (samples, *_, channels) = np.random.default_rng(0), shape
    cells = rng.integers(-2, 3, shape)
    means = rng.integers(-1, 2, (samples, 1, 1, channels))
    cells += means - cells[:, ::-1, ::-1]
    first, second = rng.integers(-1, 2, (2, units, channels))
    first *= rng.random(first.shape) < 8 / channels
    second *= rng.random(second.shape) < 4 / units
    first_bias, second_bias = (rng.integers(-1, 2, n) * (not linear) for n in (units, channels))
    inputs = {"x": cells, **({"other": rng.integers(-3, 4, shape)} if residual else {})}
    gates = np.clip(np.maximum(means @ first.T + first_bias, 0) @ second + second_bias, -5, 7)
    expected = cells * gates + inputs.get("other", 0)

    graph = graphconv.Graph()
    tensors = {name: graph.input(name, shape, dtype) for name in inputs}

    def constant(array, *shape):
        return graph.constant(np.ascontiguousarray(array).reshape(shape).astype(dtype))

    ones = constant(np.ones(channels), channels, 1, 1, 1)
    x = graph.forward(tensors["x"], ones, groups=channels, **LAST)
    mean = graph.mean(x, (1, 2), keepdims=not linear)
    if linear:
        hidden = graph.relu(mean @ constant(first.T, channels, units))
        gate = hidden @ constant(second, units, channels)
        gate = graph.reshape(gate, (samples, 1, 1, channels))
    else:
        w = constant(first, units, 1, 1, channels), constant(first_bias, units)
        hidden = graph.forward(mean, *w, activation="relu", **LAST)
        w = constant(second.T, channels, 1, 1, units), constant(second_bias, channels)
        gate = graph.forward(hidden, *w, **LAST)
    y = x * graph.clip(gate, -5, 7)
    graph.output("y", y + tensors["other"] if residual else y)
    if change:
        change(graph, mean, hidden, gate)
    return graph, {name: array.astype(dtype) for name, array in inputs.items()}, expected


def kinds(tasks):
    return [node.kind for node in tasks.nodes.values()]


def exact_excitation(target, *sizes, **options):
    graph, inputs, expected = excitation(*sizes, **options)
    tasks = lower(graph._flow(), target, passes=ONLY_KERNELS).tasks
    assert kinds(tasks)[-2:] == ["squeeze", "excite"]
    return tasks, lambda: np.testing.assert_array_equal(serial.run(tasks, inputs)["y"], expected)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        pytest.param("float16", {"linear": True, "residual": True}, marks=long),
        pytest.param("bfloat16", {"residual": True}, marks=long),
    ],
)
def test_an_excitation_is_exact_on_small_integers(backend, dtype, options):
    most = 64 if dtype == "float32" else 256
    sizes = [((1, 61, 67, 16), 3), ((3, 7, 7, 1168), 49), ((2, 1, 3, 80), most), ((2, 9, 5, 8), 1)]
    for shape, units in sizes:
        exact_excitation(serial.target(backend=backend), shape, units, dtype, **options)[1]()


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("value", np.float32([0.1, 0.3, 1 / 3, 0.7, 1.1]))
def test_an_excitation_of_like_terms_stays_within_the_limit(backend, value):
    shape, channels, units, graph = (1, 7, 7, 1024), 1024, 64, graphconv.Graph()

    def product(x, value, *sizes, **options):
        return graph.forward(x, graph.constant(np.full(sizes, value, "f4")), **options, **LAST)

    x = product(graph.input("x", shape), 1, channels, 1, 1, 1, groups=channels)
    hidden = product(graph.mean(x, (1, 2), keepdims=True), value, units, 1, 1, channels)
    graph.output("y", x * product(graph.relu(hidden), value, channels, 1, 1, units))
    tasks = lower(graph._flow(), serial.target(backend=backend), passes=ONLY_KERNELS).tasks
    assert kinds(tasks)[-1] == "excite"
    y = serial.run(tasks, {"x": np.ones(shape, "f4")})["y"]
    np.testing.assert_allclose(y, float(value) ** 2 * channels * units, 1e-6)


@pytest.mark.parametrize("target", [Target(AVX2_CPU), Target(H100)], ids=["cpu", "hopper"])
@pytest.mark.parametrize("options", [{}, {"linear": True}, {"residual": True}])
def test_an_excitation_takes_two_launches(target, options):
    flow = excitation((2, 14, 14, 96), 24, **options)[0]._flow()
    assert kinds(lower(flow, target).tasks)[1:] == ["squeeze", "excite"]


@pytest.mark.parametrize(
    ("shape", "units", "change"),
    [
        ((2, 7, 7, 12), 4, None),
        ((1, 7, 7, 16), 65, None),
        ((64, 2, 2, 512), 64, None),
        ((2, 7, 7, 16), 4, lambda graph, mean, hidden, gate: graph.output("mean", mean)),
        ((2, 7, 7, 16), 4, lambda graph, mean, hidden, gate: graph.output("hidden", hidden)),
        ((2, 7, 7, 16), 4, lambda graph, mean, hidden, gate: graph.output("gate", gate)),
    ],
)
def test_other_sizes_and_steps_that_others_read_stay_apart(shape, units, change):
    flow = excitation(shape, units, change=change)[0]._flow()
    assert "squeeze" not in kinds(lower(flow, Target(AVX2_CPU)).tasks)


def expansion(shape, features, taps=3, *, bias=True, change=None, **options):
    """A graph, its inputs and its result, all channels-last."""
    x, graph = integers(shape), graphconv.Graph()
    options = {"padding": taps // 2, "groups": features, **options}
    layers = [
        ((features, 1, 1, shape[3]), {"activation": "relu6"}),
        ((features, taps, taps, features // options["groups"]), options),
    ]
    tensors, expected = [graph.input("x", shape)], x
    for seed, (w, own) in enumerate(layers, 1):
        arrays = [integers(w, seed), integers(features, seed)][: 1 + bias]
        tensors.append(graph.forward(tensors[-1], *map(graph.constant, arrays), **own, **LAST))
        problem = graphconv.Problem("forward", expected.shape, w, bias=bias, **own, **LAST)
        expected = reference(problem, expected, *arrays).astype(np.float32)
    graph.output("y", graph.clip(tensors[-1], -40, 50))
    if change:
        change(graph, tensors[1])
    return graph, {"x": x}, np.clip(expected, -40, 50)


def exact_expansion(target, *sizes, **options):
    graph, inputs, expected = expansion(*sizes, **options)
    tasks = lower(graph._flow(), target, passes=ONLY_KERNELS).tasks
    assert kinds(tasks)[-1] == "expansion"
    return tasks, lambda: np.testing.assert_array_equal(serial.run(tasks, inputs)["y"], expected)


@pytest.mark.parametrize(
    ("taps", "stride", "width"),
    [
        (3, 2, None),
        *(pytest.param(*each, marks=long) for each in [(3, 1, 8), (5, 1, None), (7, 2, 4)]),
    ],
)
def test_an_expansion_is_exact_on_small_integers(taps, stride, width):
    target = serial.target()
    if target.device.is_gpu:
        pytest.skip("only CPUs have the kernel")
    target = Target(replace(target.device, vector_width=width or target.device.vector_width))
    for shape, features, options in [
        ((1, 23, 300, 5), 48, {}),
        ((3, 7, 7, 70), 139, {"bias": False}),
        ((1, 30, 1, 33), 96, {"padding": ((taps - 1, 0), (0, taps - 1))}),
        ((2, 9, 16, 1), 48, {"padding": 0}),
    ]:
        exact_expansion(target, shape, features, taps, stride=stride, **options)[1]()


@pytest.mark.parametrize(
    ("target", "features", "options"),
    [
        (H100, 96, {}),
        (AVX2_CPU, 16, {}),
        (AVX2_CPU, 96, {"dilation": 2}),
        (AVX2_CPU, 96, {"stride": (1, 2)}),
        (AVX2_CPU, 96, {"padding": 3}),
        (AVX2_CPU, 96, {"groups": 48}),
        (AVX2_CPU, 96, {"change": lambda graph, wide: graph.output("wide", wide)}),
    ],
)
def test_other_pairs_of_convolutions_stay_apart(target, features, options):
    flow = expansion((1, 9, 9, 24), features, **options)[0]._flow()
    assert "expansion" not in kinds(lower(flow, Target(target)).tasks)


def channels_first(shape, taps, **options):
    """An expansion, its input and its result."""
    x, first, second = (
        integers(shape),
        integers((50, shape[1], taps, taps), 1),
        integers((50, 1, 3, 3), 2),
    )
    graph, depthwise = graphconv.Graph(), {"padding": 1, "stride": 2, "groups": 50}
    wide = graph.forward(
        graph.input("x", shape), graph.constant(first), activation="relu", **options
    )
    graph.output("y", graph.forward(wide, graph.constant(second), **depthwise))
    y = reference(
        graphconv.Problem("forward", shape, first.shape, activation="relu", **options), x, first
    )
    y = reference(
        graphconv.Problem("forward", y.shape, second.shape, **depthwise),
        y.astype(np.float32),
        second,
    )
    return graph._flow(), {"x": x}, {"y": y}


def exact_channels_first(target, *sizes, **options):
    flow, inputs, expected = channels_first(*sizes, **options)
    tasks = lower(flow, target, passes=ONLY_KERNELS).tasks
    assert ("expansion" in kinds(tasks)) != gpu_style(target)
    return tasks, lambda: np.testing.assert_equal(serial.run(tasks, inputs), expected)


@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((2, 3, 37, 600), 3, {"stride": 2, "padding": ((0, 1), (1, 2))}),
        ((1, 3, 5, 2), 3, {"stride": 2, "padding": 2}),
        pytest.param((2, 4, 19, 33), 3, {"padding": 1}, marks=long),
        pytest.param((2, 5, 6, 7), 1, {}, marks=long),
    ],
)
def test_stems_and_expansions_that_are_declared_channels_first(shape, taps, options, monkeypatch):
    exact_channels_first(serial.target(), shape, taps, **options)[1]()
    flow, inputs, expected = channels_first(shape, taps, **options)
    simulation.simulate_kernels(monkeypatch)
    np.testing.assert_equal(simulation.run(lower(flow, Target(AVX2_CPU)), inputs), expected)
