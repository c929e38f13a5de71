"""What planning costs as graphs and models grow. Calls are counted, since times vary."""

import importlib
import sys
from pathlib import Path

import pytest

import graphconv
from graphconv.graph.building import core
from graphconv.graph.lowering import emitter
from graphconv.graph.lowering.lower import lower
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import Role
from tests.support.devices import AVX2_CPU, H100
from tests.support.markers import long


@pytest.fixture
def planning(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("planning")


@pytest.mark.parametrize("kind", ["chain", "fan", "training"])
def test_each_further_operation_takes_as_many_calls(planning, kind):
    def calls(nodes):
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            lower(getattr(planning, kind)(nodes)._flow(), Target(AVX2_CPU))
        finally:
            sys.setprofile(None)
        return count[0]

    _, few, more, most = map(calls, (12, 12, 48, 192))
    assert (most - more) / 144 < 1.1 * (more - few) / 36


def test_graphs_past_the_limits_are_refused(planning, monkeypatch):
    monkeypatch.setattr(emitter, "MAX_NODES", 5)
    with pytest.raises(graphconv.ProblemError, match="launches than the limit of 5"):
        lower(planning.chain(6)._flow(), Target(AVX2_CPU))
    monkeypatch.setattr(core, "MAX_OPERATIONS", 10)
    with pytest.raises(graphconv.ProblemError, match="10 operations, which is the limit"):
        planning.chain(6)


@pytest.mark.parametrize(
    ("device", "dtype", "copies"),
    [
        (AVX2_CPU, "float32", 2),
        pytest.param(H100, "float16", 2, marks=long),
        (H100, "float32", 3),
    ],
)
def test_ten_batch_sizes_of_resnet50_share_their_weights(planning, device, dtype, copies):
    network, graphs, sizes = planning.ResNet50(dtype), [], {}
    for batch in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64):
        graphs.append(graph := graphconv.Graph())
        network(graph, graph.input("x", (batch, 3, 224, 224), dtype))
        tasks, setup, *_ = lower(graph._flow(), Target(device))
        for name, tensor in tasks.tensors.items():
            if tensor.role is Role.CONSTANT:
                sizes[setup.recipes.get(name) or tensor.data] = tensor.nbytes
    assert 0.99 < sum(sizes.values()) / sum(array.nbytes for array in network.arrays) <= copies
