"""Depthwise layers on Hopper's tensor cores, which other devices emulate."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.hopper.strips import Strips
from graphconv.problem.problem import DIRECTIONS
from graphconv.problem.reference import reference
from graphconv.selection.choose import choose
from graphconv.solvers import direct as solvers
from tests.solvers.test_direct import first_node, square
from tests.solvers.test_epilogue import assert_gated
from tests.support.convolutions import (
    assert_right,
    integer_operands,
    make_problem,
    run,
    run_with_residual,
)
from tests.support.devices import A100, H100
from tests.support.hopper import hopper_target
from tests.support.markers import long
from tests.support.views import first_by_default

KERNELS = ("depthwise_bands", "depthwise_diagonals")


def layer(direction, sizes=(17, 15), taps=5, dtype="float16", groups=40, **options):
    return square(direction, groups, sizes, taps, dtype, **{"padding": 2} | options, layout="NHWC")


def direct(problem, target):
    solution = choose(problem, target, solver="depthwise").solution
    return choose(problem, target, solver=replace(solution, config="mma=1"))


@pytest.fixture
def target(monkeypatch):
    """With short strips, of which a weight gradient's work-group takes several."""
    monkeypatch.setattr(solvers, "best_strips", lambda job, *_: Strips(job, 6, 1 + job.correlates))
    return hopper_target("mma")


@pytest.mark.parametrize(
    ("direction", "dtype", "taps", "stride"),
    first_by_default(
        3,
        ["forward", "float16", 5, 1],
        ["backward_data", "bfloat16", 5, 2],
        ["backward_weights", "float16", 5, 2],
        *([direction, "bfloat16", 7, 1] for direction in DIRECTIONS),
        ["forward", "float16", 5, 2],
        ["backward_weights", "bfloat16", 5, 1],
    ),
)
def test_any_padding(target, direction, dtype, taps, stride):
    for padding in (0, 2, 8, ((4, 1), (0, 3))):
        problem = layer(direction, taps=taps, dtype=dtype, stride=stride, padding=padding)
        choice = direct(problem, target)
        assert first_node(choice).kernel in KERNELS
        assert_right(problem, choice, integer_operands(problem, np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("direction", "dtype", "stride"), [("forward", "float16", 1), ("backward_data", "bfloat16", 2)]
)
def test_what_is_not_finite_reaches_only_its_own_windows(target, direction, dtype, stride):
    problem = replace(layer(direction, dtype=dtype, stride=stride), bias=False)
    operands = integer_operands(problem, np.random.default_rng(0))
    image = next(iter(operands.values()))
    image[0, 0, -1, 0], image[1, 3, 0, 39], image[1, 7, 4, 8] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        want = reference(problem, *operands.values()).astype(dtype).astype(float)
    got = run(problem, direct(problem, target).tasks, operands)
    np.testing.assert_array_equal(got.astype(float), want)


def test_bias_addend_and_relu(target):
    problem, rng = layer("forward"), np.random.default_rng(1)
    operands = integer_operands(problem, rng)
    addend = rng.integers(-9, 10, problem.output_shape).astype(problem.dtype)
    got = run_with_residual(problem, direct(problem, target), target, operands, addend)
    want = np.maximum(reference(problem, *operands.values()) + addend, 0)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_hopper_chooses_them_for_large_layers_with_channels_last(direction):
    def kernel(device, layout, dtype="float16"):
        options = {"groups": 240, "padding": 2, "layout": layout}
        problem = make_problem(direction, 64, 240, 240, (28, 28), (5, 5), dtype, **options)
        return first_node(choose(problem, Target(device))).kernel

    assert kernel(H100, "NHWC") in KERNELS
    others = kernel(A100, "NHWC"), kernel(H100, "NCHW"), kernel(H100, "NHWC", "float32")
    assert not {*others} & {*KERNELS}


@long
def test_a_chain_reads_broadcast_operands(target):
    problem = layer("forward")
    assert_gated(problem, direct(problem, target), target, np.random.default_rng(2))
