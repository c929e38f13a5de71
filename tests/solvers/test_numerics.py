"""Real values, long sums, non-finite values, split reductions and the fused addend."""

import math
from dataclasses import replace

import numpy as np
import pytest

from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.problem import DIRECTIONS
from graphconv.problem.reference import reference
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose, ranked_choices
from graphconv.selection.request import make_request
from graphconv.solvers import slicing
from graphconv.solvers.config import SolverConfig
from tests.support import serial
from tests.support.convolutions import (
    assert_right,
    integer_operands,
    make_problem,
    random_problem,
    run,
    run_with_residual,
)
from tests.support.markers import IS_LONG


def all_choices(problem, limit=None):
    return ranked_choices(make_request(problem, serial.target(), (), limit))


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize(
    "problem",
    [
        make_problem("backward_weights", 128, 2, 3, (112, 112), (2, 2), padding=1),
        make_problem("backward_weights", 128, 2, 3, (112, 112), (1, 1), "float16"),
        make_problem("forward", 1, 30000, 5, (4, 4), (3, 3), layout="NHWC"),
        make_problem("backward_data", 1, 2, 30000, (6, 6), (3, 3), "bfloat16", stride=2),
        make_problem("backward_data", 1, 1, 1, (6000,), (3000,)),
    ],
    ids=lambda problem: problem.command,
)
def test_long_sums_of_one_sign_stay_within_the_limit(problem, limit):
    rng = np.random.default_rng(0)
    operands = {
        name: (rng.random(shape, np.float32) / 8).astype(dtype)
        for name, (shape, dtype) in problem.operands.items()
    }
    want = reference(problem, *operands.values())
    for choice in all_choices(problem, limit):
        found = deviation(run(problem, choice.tasks, operands), want)
        assert found.within(error_limit(problem.dtype)), (choice.solution, found)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        ("implicit_gemm", make_problem("forward", 1, 64, 32, (5, 5), (3, 3), layout="NHWC")),
        ("implicit_gemm", make_problem("forward", 1, 9000, 32, (4, 4), (3, 3), layout="NHWC")),
        (
            "implicit_gemm",
            make_problem("forward", 1, 512, 512, (12, 12), (5, 5), groups=32, layout="NHWC"),
        ),
        (
            "implicit_gemm",
            make_problem("backward_weights", 8, 32, 32, (56, 56), (1, 1), groups=8, layout="NHWC"),
        ),
        ("gemm_col2im", make_problem("backward_data", 1, 1, 2, (700,), (300,))),
    ],
)
def test_constant_terms_which_all_round_alike_stay_within_the_limit(backend, solver, problem):
    target = serial.target(backend=backend)
    if backend and (problem.groups > 1 or solver == "gemm_col2im") and not IS_LONG:
        pytest.skip("set GRAPHCONV_LONG_TESTS=1")
    choice = choose(problem, target, solver=solver)
    first, second = ((name, np.ones(*kind)) for name, kind in problem.operands.items())
    counts = reference(problem, first[1], second[1])
    for value in np.float32([0.1, 0.3, 1 / 3, 0.7, 0.9, 1.1]):
        got = run(problem, choice.tasks, {first[0]: first[1] * value, second[0]: second[1]})
        np.testing.assert_allclose(got, counts * float(value), rtol=1e-6)


@pytest.mark.parametrize("period", [8, 32])
def test_constant_terms_between_regular_zeros_stay_within_the_limit(period):
    problem = make_problem("forward", 1, 512, 64, (9, 9), (1, 1), layout="NHWC")
    choice = choose(problem, serial.target(), solver="implicit_gemm")
    x, w = (np.ones(*kind) for kind in problem.operands.values())
    w[..., ::period] = 0
    for value in np.float32([0.1, 0.3, 1 / 3, 0.7, 0.9, 1.1]):
        got = run(problem, choice.tasks, {"x": x * value, "w": w})
        np.testing.assert_allclose(got, (512 - 512 // period) * float(value), rtol=1e-6)


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_reaches_only_the_windows_that_hold_it(direction, poison):
    rng = np.random.default_rng(1)
    for _ in range(8):
        problem = random_problem(rng, direction, activation=None)
        operands = integer_operands(problem, rng)
        name = next(iter(operands))
        marked = {key: np.full_like(array, key == "w") for key, array in operands.items()}
        cell = tuple(rng.integers(operands[name].shape))
        marked[name][cell], operands[name][cell] = 1, poison
        reached = reference(problem, *marked.values()) != 0
        for choice in all_choices(problem):
            got = run(problem, choice.tasks, operands)
            np.testing.assert_array_equal(~np.isfinite(got), reached, err_msg=str(choice.solution))


@pytest.mark.parametrize(
    ("direction", "dtype", "atomic", "kinds"),
    [
        *((direction, "float32", False, ["gemm", "reduce"]) for direction in DIRECTIONS),
        ("backward_weights", "float32", True, ["set_zero", "gemm"]),
        ("backward_weights", "float16", True, ["set_zero", "gemm", "cast"]),
        ("forward", "float32", True, ["set_zero", "gemm", "cast"]),
    ],
)
def test_both_forms_of_split_reduction(direction, dtype, atomic, kinds):
    epilogue = {"bias": True, "activation": "relu"} if direction == "forward" else {}
    problem = make_problem(direction, 9, 70, 66, (9, 7), (3, 2), dtype, groups=2, **epilogue)
    default = choose(problem, serial.target(), solver="implicit_gemm")
    split = replace(default.gemms[0][1], splits=3, atomic=atomic)
    request = make_request(problem, serial.target(), (), None)
    choice = build(request, default.solver, SolverConfig(gemm=split))
    assert [node.kind for node in choice.tasks.nodes.values()] == kinds
    assert_right(problem, choice, integer_operands(problem, np.random.default_rng(2)))


def test_a_split_tile_writes_its_own_cells_only():
    problem = make_problem("backward_data", 2, 5, 90, (9, 8), (3, 3), stride=2, padding=1)
    default = choose(problem, serial.target(), solver="implicit_gemm_tilda")
    request = make_request(problem, serial.target(), (), None)
    choice = build(
        request, default.solver, SolverConfig(gemm=replace(default.gemms[0][1], splits=2))
    )
    assert [node.kind for node in choice.tasks.nodes.values()] == ["gemm", "reduce"] * 4
    assert_right(problem, choice, integer_operands(problem, np.random.default_rng(3)))


@pytest.mark.parametrize(
    "options",
    [{}, {"transposed": True}, {"transposed": True, "rank": 2, "taps": (1, 1), "padding": 0}],
)
def test_an_addend_is_fused_before_the_activation(options):
    rng = np.random.default_rng(4)
    for _ in range(6):
        problem = random_problem(rng, "forward", activation=None, **options)
        operands = integer_operands(problem, rng)
        addend = rng.integers(-9, 10, problem.output_shape).astype(problem.dtype)
        want = np.maximum(reference(problem, *operands.values()) + addend, 0)
        for choice in all_choices(problem):
            got = run_with_residual(problem, choice, serial.target(), operands, addend)
            np.testing.assert_array_equal(got, want, err_msg=str(choice.solution))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("images", [2, 0.5])
def test_a_lowered_offset_limit_slices_the_batch_and_then_widens_offsets(direction, images):
    problem = make_problem(direction, 5, 4, 4, (6, 6), (3, 3), "float16", padding=1)
    target = serial.target(offset_limit=int(images * 4 * 6 * 6))
    operands = integer_operands(problem, np.random.default_rng(5))
    choice = choose(problem, target, solver="implicit_gemm")
    assert [gemm.batch for gemm, _ in choice.gemms] == ([2, 2, 1] if images == 2 else [1] * 5)
    assert all(gemm.span > target.offset_limit for gemm, _ in choice.gemms) == (images < 1)
    assert_right(problem, choice, operands)
    assert_right(problem, choose(problem, target, workspace_limit=0), operands)


@pytest.mark.parametrize(("backend", "dtype"), [(None, "float16"), ("portable", "float32")])
def test_more_pixels_than_a_gemm_can_count_need_no_workspace(monkeypatch, backend, dtype):
    rng, target = np.random.default_rng(6), serial.target(backend=backend)
    for _ in range(12):
        problem = random_problem(rng, "backward_weights", dtype, n=7)
        conv = make_request(problem, target, (), None).conv
        pixels = max(math.prod(conv.sizes), math.prod(conv.positions))
        monkeypatch.setattr(slicing, "MAX_EXTENT", 3 * pixels)
        choice = choose(problem, target, workspace_limit=0)
        assert list(choice.tasks.nodes) == ["weight_sum"]
        assert_right(problem, choice, integer_operands(problem, rng))
