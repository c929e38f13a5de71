"""The depthwise kernels in both of their forms. Forcing a GPU back end forces the GPU form."""

import numpy as np
import pytest

from graphconv.kernels.common.target import Target
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.problem import DIRECTIONS
from graphconv.problem.reference import reference
from graphconv.selection.choose import choose
from tests.support import serial
from tests.support.convolutions import (
    LAYOUTS,
    assert_right,
    integer_operands,
    make_problem,
    random_problem,
    run,
    run_with_residual,
)
from tests.support.devices import AVX2_CPU, H100

both_forms = pytest.mark.parametrize("backend", ["cpu", "portable"])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
every_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def depthwise(problem, backend, limit=None):
    target = serial.target(backend=backend)
    return choose(problem, target, solver="depthwise", workspace_limit=limit)


@both_forms
@both_layouts
@every_direction
def test_any_rank_stride_dilation_and_multiplier(backend, layout, direction):
    rng = np.random.default_rng(0)
    for rank, multiplier in [(1, 1), (2, 1), (3, 1), (2, 3), (3, 2)]:
        sizes = {"groups": 19, "c": 19, "k": 19 * multiplier, "taps": (2, 4, 2)[:rank]}
        options = {"rank": rank, "layout": layout, "transposed": False}
        problem = random_problem(rng, direction, **sizes, **options)
        assert_right(problem, depthwise(problem, backend), integer_operands(problem, rng))


@both_forms
@pytest.mark.parametrize(
    ("direction", "layout", "dtype", "taps", "stride"),
    [
        ("forward", "NHWC", "float16", 3, 2),
        ("backward_data", "NHWC", "bfloat16", 3, 2),
        ("backward_weights", "NHWC", "float16", 7, 1),
        ("forward", "NCHW", "float64", 5, 1),
        ("backward_data", "NCHW", "float32", 5, 2),
        ("backward_weights", "NCHW", "float32", 3, 2),
    ],
)
def test_windows_that_share_their_loads(backend, direction, layout, dtype, taps, stride):
    rng = np.random.default_rng(1)
    for padding in (0, 1, ((4, 1), (3, 6))):
        options = {"groups": 328, "stride": stride, "padding": padding, "layout": layout}
        bias = direction == "forward"
        problem = make_problem(
            direction, 2, 328, 328, (15, 15), (taps, taps), dtype, bias=bias, **options
        )
        choice = depthwise(problem, backend)
        assert ("TAPS", str(taps)) in choice.tasks.nodes["depthwise"].program.defines
        assert_right(problem, choice, integer_operands(problem, rng))


@both_forms
@both_layouts
@pytest.mark.parametrize("transposed", [False, True])
def test_bias_addend_and_relu(backend, layout, transposed):
    rng = np.random.default_rng(2)
    options = {"groups": 19, "stride": 3, "bias": True, "transposed": transposed, "layout": layout}
    problem = make_problem("forward", 2, 19, 19, (6, 13), (2, 2), **options)
    target = serial.target(backend=backend)
    operands = integer_operands(problem, rng)
    addend = rng.integers(-9, 10, problem.output_shape).astype(problem.dtype)
    got = run_with_residual(problem, depthwise(problem, backend), target, operands, addend)
    want = np.maximum(reference(problem, *operands.values()) + addend, 0)
    np.testing.assert_array_equal(got, want)


@both_forms
@both_layouts
@pytest.mark.parametrize("limit", [None, 0])
def test_a_long_weight_gradient_is_blocked_with_or_without_workspace(backend, layout, limit):
    problem = make_problem(
        "backward_weights", 48, 17, 17, (99, 99), (1, 2), groups=17, layout=layout
    )
    rng = np.random.default_rng(3)
    operands = {name: rng.random(shape, kind) for name, (shape, kind) in problem.operands.items()}
    choice = depthwise(problem, backend, limit)
    assert limit is None or choice.workspace_bytes == 0
    found = deviation(run(problem, choice.tasks, operands), reference(problem, *operands.values()))
    assert found.within(error_limit(problem.dtype))


@both_forms
@both_layouts
def test_a_nan_reaches_only_the_windows_that_hold_it(backend, layout):
    problem = make_problem(
        "forward", 2, 19, 19, (6, 13), (2, 2), groups=19, padding=1, layout=layout
    )
    operands = integer_operands(problem, np.random.default_rng(4))
    marked = np.zeros_like(operands["x"])
    marked[1, 3, 0, -1], operands["x"][1, 3, 0, -1] = 1, np.nan
    reached = reference(problem, marked, np.ones_like(operands["w"])) != 0
    got = run(problem, depthwise(problem, backend).tasks, operands)
    np.testing.assert_array_equal(np.isnan(got), reached)


@pytest.mark.parametrize("device", [AVX2_CPU, H100], ids=lambda device: device.name)
@both_layouts
@every_direction
def test_it_is_chosen_for_mobile_layers_and_sizes_need_few_programs(device, layout, direction):
    programs = set()
    for n, size in zip(range(8, 58), range(14, 64), strict=True):
        options = {"groups": 144, "padding": 1, "layout": layout}
        problem = make_problem(direction, n, 144, 144, (size, size), (3, 3), "float16", **options)
        choice = choose(problem, Target(device))
        assert choice.solver.name == "depthwise"
        programs.add(choice.tasks.nodes["depthwise"].program)
    assert len(programs) <= 4  # two lengths of run, split or not
