"""find for a whole graph."""

from unittest import mock

import numpy as np

import graphconv
from graphconv.tuning.trial import Trial
from tests.support.runtimes import integers
from tests.tuning.test_find import prefer

WEIGHTS = integers((32, 32, 3, 3))


def build(graph, x):
    y = graph.forward(graph.relu(x), graph.constant(WEIGHTS), padding=1, name="layer")
    graph.output("y", graph.mean(graph.relu(y + 1), (2, 3)))


def network():
    graph = graphconv.Graph()
    build(graph, graph.input("x", (1, 32, 4, 4)))
    return graph


async def test_a_graph_plans_what_find_measured_and_a_repeat_measures_nothing(monkeypatch):
    x, model = integers((1, 32, 4, 4)), graphconv.Model(build)
    before = await model(x)
    (estimated,) = (await model.plan(x.shape)).operations
    assert not estimated.measured
    outsider = graphconv.solutions(estimated.problem)[1].solver
    prefer(monkeypatch, outsider)
    (found,) = await model.find(x.shape)
    assert (found.name, found.solver, found.measured) == ("layer", outsider, True)
    assert f"measured {found.solution.time_ms:.4f} ms" in repr(graphconv.PlannedOperations([found]))
    assert (await model.plan(x.shape)).operations == (found,)
    np.testing.assert_array_equal((await model(x))["y"], before["y"])

    with mock.patch.object(Trial, "measure", side_effect=AssertionError):
        assert await graphconv.find(network()) == [found]


async def test_a_graph_takes_the_winner_of_a_layer_that_was_measured_alone(monkeypatch):
    problem = graphconv.Problem("forward", (1, 32, 4, 4), WEIGHTS.shape, padding=1)
    outsider = graphconv.solutions(problem)[1].solver
    prefer(monkeypatch, outsider)
    await graphconv.find(problem)
    (operation,) = (plan := await graphconv.plan(network())).operations
    assert (operation.solver, operation.measured) == (outsider, True)
    assert f"{outsider} (measured)" in str(plan)
