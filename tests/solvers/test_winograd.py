"""The Cook-Toom generator, and the Winograd solvers' bounds and graphs."""

import itertools

import networkx as nx
import numpy as np
import pytest

from graphconv.errors import SolverError
from graphconv.kernels.common.target import Target
from graphconv.kernels.winograd.cook_toom import filtering
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.reference import reference
from graphconv.scheduler.plan.schedule import make_schedule
from graphconv.scheduler.plan.tasks import Role
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose, rank_solutions
from graphconv.selection.request import make_request
from graphconv.solvers.config import SolverConfig
from graphconv.solvers.registry import lookup
from graphconv.solvers.winograd_wrw import WINOGRAD_WRW
from tests.support import serial
from tests.support.convolutions import LAYOUTS, make_problem, run, run_with_residual
from tests.support.devices import A100, AVX2_CPU

CPU, GPU = Target(AVX2_CPU), Target(A100)


def normal_operands(problem, mean=0):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(mean, size=shape).astype(dtype)
        for name, (shape, dtype) in problem.operands.items()
    }


def assert_within_bound(problem, choice, mean=0):
    operands = normal_operands(problem, mean)
    found = deviation(run(problem, choice.tasks, operands), reference(problem, *operands.values()))
    # In float64 the transforms lose as many digits as in float32, from a smaller rounding error.
    bound = choice.solver.error_bound * (2**-29 if problem.dtype == np.float64 else 1)
    assert found.within(error_limit(problem.dtype, solver_bound=bound)), (problem.command, found)


def tiled(problem, target, tile, images=0):
    config = SolverConfig((("tile", tile),), images)
    return build(make_request(problem, target, (), None), lookup("winograd"), config)


@pytest.mark.parametrize("spacing", [1, 2])
def test_the_matrices_give_the_correlation_exactly(spacing):
    for outputs, taps in itertools.product(range(1, 8), range(1, 7)):
        if outputs + taps - 1 > 9:
            continue
        algorithm = filtering(outputs, taps, spacing)
        cells = outputs + (taps - 1) * spacing
        assert algorithm.points == outputs + (taps - 1) * min(spacing, outputs)
        for i, r, cell in itertools.product(range(outputs), range(taps), range(cells)):
            products = zip(algorithm.output[i], algorithm.filter, algorithm.data, strict=True)
            assert sum(a * g[r] * b[cell] for a, g, b in products) == (cell == i + r * spacing)


def test_the_family_keeps_its_names_numbers_and_bounds():
    names = "f3x2 f3x3 f3x4 f3x5 f3x6 f5x3 f5x4 f7x2 f7x3 f7x2_h f7x3_h f7x2_w f7x3_w"
    for number, name in enumerate(names.split(), 1010):
        solver = lookup(number)
        assert solver.name == f"winograd_wrw_{name}"
        want = (1e-4, True) if "7x3" in name else (16e-6, False)
        assert (solver.error_bound, solver.named_only) == want
    assert [lookup(number).name for number in (1008, 1009)] == ["depthwise", "winograd"]


@pytest.mark.parametrize("solver", WINOGRAD_WRW, ids=lambda solver: solver.name)
def test_a_weight_gradient_stays_within_its_bound(solver):
    """A mean makes the sums grow without cancelling, which is the harder case."""
    for stride, (layout, mean) in itertools.product(
        range(1, solver.most_stride + 1), zip(LAYOUTS, (0, 2), strict=True)
    ):
        options = {"stride": stride, "padding": ((1, 2), (3, 0)), "layout": layout}
        problem = make_problem("backward_weights", 6, 9, 8, (44, 39), solver.taps, **options)
        assert_within_bound(problem, choose(problem, serial.target(), solver=solver.name), mean)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_3x3_stays_within_its_bound_with_groups_dilation_and_slices(direction, tile):
    for layout, options in itertools.product(
        LAYOUTS, [{"padding": 1}, {"padding": ((4, 0), (0, 3)), "groups": 2, "dilation": (3, 2)}]
    ):
        problem = make_problem(direction, 5, 150, 70, (13, 10), (3, 3), layout=layout, **options)
        assert_within_bound(problem, tiled(problem, serial.target(), tile, images=2), mean=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types(dtype):
    problem = make_problem("forward", 2, 19, 9, (9, 8), (3, 3), dtype, layout="NHWC", bias=True)
    assert_within_bound(problem, tiled(problem, serial.target(), 4))


def test_a_sliced_half_precision_weight_gradient_with_wide_offsets():
    problem = make_problem("backward_weights", 3, 19, 9, (9, 8), (3, 3), "float16", stride=(1, 2))
    target = serial.target(offset_limit=10)
    assert_within_bound(problem, choose(problem, target, solver="winograd_wrw_f3x2"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_form(layout):
    target = serial.target(backend="portable")
    problem = make_problem("forward", 3, 20, 12, (9, 8), (3, 3), layout=layout, bias=True, groups=2)
    assert_within_bound(problem, tiled(problem, target, 2, images=2))
    problem = make_problem("backward_weights", 3, 20, 12, (9, 8), (3, 3), layout=layout)
    assert_within_bound(problem, choose(problem, target, solver="winograd_wrw_f3x2"))


@pytest.mark.parametrize("transposed", [False, True])
def test_bias_addend_and_relu(transposed):
    problem = make_problem("forward", 2, 9, 11, (7, 6), (3, 3), bias=True, transposed=transposed)
    target = serial.target()
    operands = normal_operands(problem)
    addend = np.random.default_rng(1).normal(0, 9, problem.output_shape).astype(problem.dtype)
    got = run_with_residual(problem, tiled(problem, target, 4), target, operands, addend)
    want = np.maximum(reference(problem, *operands.values()) + addend, 0)
    assert deviation(got, want).within(16e-6)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("stride", "points"), [(1, 6 * 6), (2, 9 * 9)])
def test_a_weight_gradient_transforms_side_by_side(target, stride, points):
    n, c, k, size = 2, 128, 256, 15 * stride
    options = {"stride": stride, "padding": 1}
    problem = make_problem("backward_weights", n, c, k, (size, size), (3, 3), "float16", **options)
    tasks = choose(problem, target, solver="winograd_wrw_f3x4").tasks
    schedule = make_schedule(tasks, alignment=512, queues=4)
    assert set(nx.transitive_reduction(schedule.graph).edges) == {
        ("transform_x", "gemm"),
        ("transform_dy", "gemm"),
        ("gemm", "transform_dw"),
    }
    tiles = n * 4 * 4
    assert schedule.workspace_bytes == 4 * points * (c * tiles + k * tiles + c * k)


def test_slices_share_the_filters_transform_and_their_temporaries():
    problem = make_problem("forward", 16, 64, 64, (56, 56), (3, 3), padding=1, layout="NHWC")
    choice = choose(problem, CPU, allow="winograd")
    assert choice.solver.name == "winograd"
    assert len(choice.gemms) > 1
    assert sum(name.endswith("transform_w") for name in choice.tasks.nodes) == 1
    assert sum(tensor.role is Role.TEMPORARY for tensor in choice.tasks.tensors.values()) == 3


def test_nine_points_run_only_when_named():
    problem = make_problem("backward_weights", 16, 64, 64, (28, 28), (7, 7), padding=3)
    names = {solution.solver for solution in rank_solutions(problem, CPU, allow="winograd")}
    assert {name for name in names if "winograd" in name} == {"winograd_wrw_f7x2"}
    assert choose(problem, CPU, solver="winograd_wrw_f7x3").solver.named_only


@pytest.mark.parametrize(
    ("solver", "direction", "options", "words"),
    [
        ("winograd", "forward", {"stride": 2}, "stride is not 1"),
        ("winograd", "forward", {"dtype": "int8"}, "int8"),
        ("winograd_wrw_f5x3", "backward_weights", {}, "not 5x5"),
        ("winograd_wrw_f3x2", "backward_weights", {"stride": 3}, "stride is above 2"),
        ("winograd_wrw_f3x2", "backward_weights", {"groups": 2}, "more than one group"),
        ("winograd_wrw_f3x2", "backward_weights", {"dilation": 2}, "dilation"),
    ],
)
def test_refusals_name_their_cause(solver, direction, options, words):
    with pytest.raises(SolverError, match=words):
        choose(make_problem(direction, 1, 4, 4, (9, 9), (3, 3), **options), CPU, solver=solver)
