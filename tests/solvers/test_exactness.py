"""Every registered solver against the reference, with outputs and temporaries starting as NaN."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from graphconv.problem.options import OPT_INS
from graphconv.problem.problem import DIRECTIONS
from graphconv.selection.candidates import build, tuning_choices
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request
from graphconv.solvers.config import SolverConfig, frozen_variant
from graphconv.solvers.registry import SOLVERS
from tests.support import pitfalls, serial
from tests.support.convolutions import assert_right, integer_operands, make_problem, random_problem
from tests.support.markers import long

PLAIN_2D = {"rank": 2, "groups": 1, "dilation": 1, "sizes": (13, 11)}
FAMILIES = [
    {},
    {"rank": 2, "taps": (1, 1), "padding": 0},
    {"rank": 3, "taps": (1, 1, 1), "padding": 0, "stride": 1},
    {"groups": 6, "c": 6, "k": 6},
    {**PLAIN_2D, "taps": (3, 3), "stride": 2},
    *({**PLAIN_2D, "taps": taps, "stride": 1} for taps in [(3, 3), (5, 5), (7, 7), (7, 1), (1, 7)]),
]
"""Between them, they must hold problems for every solver."""
EMULATED_FLOPS = 400_000

every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)


def requests_for(solver, count, target, seed, dtype="float32", **fixed):
    """Fails if the solver applies to too few of the random problems."""
    if solver.name == "direct" and target.device.is_gpu:
        pytest.skip("it runs only on a CPU")
    rng, found = np.random.default_rng([seed, solver.number]), []
    for family in itertools.islice(itertools.cycle(FAMILIES), 200 * count):
        direction = "forward" if dtype == "int8" else None
        problem = random_problem(rng, direction, dtype, **(family | fixed))
        request = make_request(problem, target, OPT_INS, None)
        if request.refusal(solver, named=True) is None:
            found.append(request)
        if len(found) == count:
            return found
    pytest.fail(f"{solver.name} was not exercised: add a family of problems that it applies to")


def assert_variants_right(request, solver, **config):
    operands = integer_operands(request.problem, np.random.default_rng(0))
    for variant in solver.variants(request.conv, request.target):
        choice = build(request, solver, SolverConfig(frozen_variant(variant), **config))
        assert_right(request.problem, choice, operands)


@every_solver
def test_random_problems(solver):
    count = 40 if solver.name == "implicit_gemm" else 4 if solver.error_bound else 15
    for request in requests_for(solver, count, serial.target(), seed=1):
        assert_variants_right(request, solver)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_random_geometries_with_the_default_choice(direction):
    rng = np.random.default_rng(2)
    for _ in range(40):
        problem = random_problem(rng, direction)
        assert_right(problem, choose(problem, serial.target()), integer_operands(problem, rng))


@pytest.mark.parametrize("problem", pitfalls.problems(), ids=lambda problem: problem.command)
def test_pitfalls_under_every_solver(problem):
    request = make_request(problem, serial.target(), (), None)
    solvers = [solver for solver in SOLVERS if request.refusal(solver, named=True) is None]
    assert len(solvers) >= 3
    for solver in solvers:
        assert_variants_right(request, solver)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("portable", "float32"),
        ("mma", "float16"),
        ("wgmma", "bfloat16"),
        pytest.param("wgmma_f32", "float32", marks=long),
        pytest.param("wgmma_patch", "float16", marks=long),
    ],
)
def test_pitfalls_on_the_gpu_back_ends(backend, dtype):
    target = serial.target(backend=backend)
    is_native = target.device.is_gpu or backend == "portable"
    small = [p for p in pitfalls.problems() if is_native or p.flops <= EMULATED_FLOPS]
    assert len(small) >= 20
    for problem in (replace(p, dtype=dtype) for p in small if p.dtype.kind != "i"):
        choice = choose(problem, target, solver="implicit_gemm_nhwc")
        assert_right(problem, choice, integer_operands(problem, np.random.default_rng(0)))


@pytest.mark.parametrize("solver", [s for s in SOLVERS if not s.error_bound], ids=lambda s: s.name)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8"])
def test_other_types(solver, dtype):
    if dtype == "int8" and solver.directions == ("backward_weights",):
        solver = SOLVERS[0]  # int8 runs forward only
    for request in requests_for(solver, 2, serial.target(), seed=3, dtype=dtype):
        assert_variants_right(request, solver)


@every_solver
def test_slices_of_the_batch(solver):
    for request in requests_for(solver, 2, serial.target(), seed=4, n=5):
        assert_variants_right(request, solver, images=2)


@every_solver
def test_a_sample_of_tuning_configurations(solver):
    rng = np.random.default_rng(5)
    (request,) = requests_for(solver, 1, serial.target(), seed=5, n=24)
    operands = integer_operands(request.problem, rng)
    choices = list(tuning_choices(request, solver))
    for index in rng.permutation(len(choices))[: 1 if solver.error_bound else 4]:
        assert_right(request.problem, choices[index], operands)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("backend", "dtype"), [("portable", "float32"), ("mma", "float16"), ("wgmma", "bfloat16")]
)
def test_forced_back_ends(backend, dtype, direction):
    """Odd channel counts reach wgmma only through the padded copies."""
    target = serial.target(backend=backend)
    if target.device.is_gpu:  # a GPU gets the tensor cores that it has, and emulates none
        target = replace(target, backend=None if backend != "portable" else backend)
    options = {"stride": 2, "padding": ((1, 0), (2, 1)), "bias": direction == "forward"}
    problem = make_problem(direction, 3, 22, 10, (9, 12), (3, 2), dtype, groups=2, **options)
    request = make_request(problem, target, (), None)
    operands = integer_operands(problem, np.random.default_rng(6))
    for solver in SOLVERS[:2] if backend != "wgmma" else SOLVERS[1:2]:
        variant = frozen_variant(solver.variants(request.conv, target)[0])
        choice = build(request, solver, SolverConfig(variant))
        assert target.backend in (None, *{config.backend for _, config in choice.gemms})
        assert_right(problem, choice, operands)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_gpu_form_of_columns(direction):
    target = serial.target(backend="portable")
    solver = "gemm_col2im" if direction == "backward_data" else "gemm_im2col"
    layout, channels = ("NCHW", 5) if direction == "backward_weights" else ("NHWC", 8)
    options = {"stride": (3, 2), "dilation": 2, "padding": 2, "layout": layout}
    problem = make_problem(direction, 1, channels, 4, (11, 9), (4, 3), **options)
    operands = integer_operands(problem, np.random.default_rng(7))
    assert_right(problem, choose(problem, target, solver=solver), operands)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("option", ["stride", "dilation", "padding"])
def test_absurd_geometry_gets_its_answer(direction, option):
    options = {
        "stride": {"stride": 10**9, "padding": 1},
        "dilation": {"dilation": 10**9, "padding": (10**9, 0)},
        "padding": {"stride": 10**8, "padding": 3 * 10**8},
    }[option]
    small = {
        "stride": {"stride": 100, "padding": 1},
        "dilation": {"dilation": 100, "padding": (100, 0)},
        "padding": {"stride": 100, "padding": 300},
    }[option]
    problem, twin = (make_problem(direction, 2, 3, 4, (7,), (2,), **o) for o in (options, small))
    request = make_request(problem, serial.target(), (), None)
    operands = integer_operands(twin, np.random.default_rng(8))
    for solver in request.solvers():
        assert_right(twin, choose(problem, request.target, solver=solver.name), operands)
