"""Two convolutions of one image as one launch."""

from dataclasses import replace

import numpy as np
import pytest

import graphconv
from graphconv.graph.lowering import lower as lowering
from graphconv.graph.operations.siblings import Siblings
from graphconv.kernels.common.target import Target
from graphconv.problem.options import in_layout
from tests.support.devices import AVX2_CPU, H100
from tests.support.markers import long
from tests.support.runtimes import integers


def block(graph, x, *, layout="NCHW", taps=(3, 1), stride=2, features=16, bias=True):
    """A residual block with a shortcut, whose weights are only ready after its first layer."""

    def convolve(x, taps, seed, **options):
        channels = x.shape[1 if layout == "NCHW" else -1]
        shape = in_layout((features, channels, *[taps] * (x.ndim - 2)), layout)
        w = -graph.constant(np.where(integers(shape, seed) < 0, -1, 1).astype(x.dtype))
        b = graph.constant(integers((features,), seed, x.dtype)) if bias or seed % 2 else None
        return graph.forward(x, w, b, padding=taps // 2, layout=layout, **options)

    main = convolve(graph.clip(convolve(x, taps[0], 1, stride=stride), 0, 3), 1, 3)
    shortcut = convolve(x, taps[1], 2, stride=stride)
    return graph.relu(main + shortcut)


def network(shape, dtype="float16", blocks=1, **options):
    graph = graphconv.Graph()
    x = -graph.input("x", shape, dtype)
    for _ in range(blocks):
        x = block(graph, x, **options)
    graph.output("y", x)
    return graph


def pairs(graph, target):
    nodes = lowering.lower(graph._flow(), target).tasks.nodes.values()
    return sum(node.layer().operation == "conv, conv" for node in nodes if node.kind == "gemm")


@pytest.mark.parametrize(
    ("device", "batch", "dtype", "expected"),
    [
        (H100, 1, "float16", 3),
        (H100, 4096, "float16", 0),
        (H100, 1, "float32", 0),
        (AVX2_CPU, 1, "float16", 0),
    ],
)
def test_they_are_joined_only_where_launches_set_the_pace(device, batch, dtype, expected):
    assert pairs(network((batch, 16, 56, 56), dtype, blocks=3), Target(device)) == expected


def test_they_stay_apart_where_one_launch_would_be_slower():
    long_sums = network((1, 2048, 4, 4), features=64, taps=(5, 1))
    assert not pairs(long_sums, replace(Target(H100), waits_for_host=True))


@pytest.mark.parametrize(
    ("backend", "shape", "options"),
    [
        ("wgmma", (1, 8, 9, 10), {}),
        *(
            pytest.param(*case, marks=long)
            for case in [
                ("wgmma", (3, 7, 6, 24), {"layout": "NHWC", "bias": False, "features": 72}),
                ("wgmma", (2, 8, 21), {"taps": (1, 5), "stride": 3}),
                ("wgmma_patch", (2, 8, 9, 10), {"taps": (3, 3), "stride": 1}),
                ("mma", (2, 8, 3, 4, 5), {}),
                ("mma", (2, 16, 5, 5), {"taps": (1, 1), "stride": 1}),
            ]
        ),
    ],
)
async def test_each_meets_only_its_own_cells(monkeypatch, backend, shape, options):
    """The clip hides an infinity from the main path, and the shortcut's window misses it."""
    x = integers(shape, 4, np.float16)
    x[(0, *[1] * (x.ndim - 1))] = np.inf
    graph = network(shape, **options)
    monkeypatch.setattr(Siblings, "pays", lambda *_: True)
    async with graphconv.Runtime(backend=backend):
        apart = await graphconv.plan(graph)
        monkeypatch.setattr(lowering, "_waits_for_host", lambda *_: True)
        joined = await graphconv.plan(graph)
        assert (len(apart.operations), len(joined.operations)) == (3, 1)
        expected = (await apart(x))["y"]
        np.testing.assert_array_equal((await joined(x))["y"], expected)
    assert np.isfinite(expected).mean() > 0.5
    assert expected.any()
