"""What a user learns from a real plan's debug report and dump."""

from math import inf, nan

import numpy as np
import pytest

import graphconv


@pytest.mark.parametrize(
    ("x", "mask", "culprit"),
    [
        ([inf, 0], [-inf, 0], "add"),
        ([0, 3e38], [-inf, 3e38], "add"),
        ([nan, 3e38], [0, 3e38], "add"),
        ([nan, inf], [0, -inf], "add"),
        ([0, 1], [-inf, 1], None),
        ([nan, 1], [-inf, inf], None),
    ],
)
async def test_a_mask_does_not_excuse_the_node_that_adds_it(x, mask, culprit):
    graph = graphconv.Graph()
    operands = (graph.input(name, (2,), "float32") for name in ("x", "mask"))
    graph.output("y", graph.add(*operands, name="add"))
    report = await (await graphconv.plan(graph)).debug(np.float32(x), np.float32(mask))
    assert report.first_nonfinite == culprit


@pytest.mark.parametrize(("second", "culprit"), [(-inf, "gemm"), (inf, None), (nan, None)])
async def test_a_sum_may_pass_infinities_on_but_not_turn_them_into_nan(second, culprit):
    x, w = np.ones((1, 2, 4, 4), np.float32), -np.ones((1, 2, 3, 3), np.float32)
    x[0, :, 1, 1] = inf, second
    problem = graphconv.Problem("forward", x.shape, w.shape)
    plan = await graphconv.plan(problem, solver="implicit_gemm")
    assert (await plan.debug(x, w)).first_nonfinite == culprit


@pytest.mark.parametrize(("stride", "launches"), [(1, 1), (2, 4)])
async def test_only_one_launch_of_several_is_labelled_with_a_tile(stride, launches):
    problem = graphconv.Problem("backward_data", (1, 2, 8, 8), (2, 2, 3, 3), stride=stride)
    plan = await graphconv.plan(problem, solver="implicit_gemm_tilda")
    assert len(plan.graph) == launches
    assert ("[tile 0]" in str(plan)) == (launches > 1)
