"""Chains of operations, and activations, in the kernel that ends each solver."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from graphconv.kernels.common.dtypes import FLOAT16, FLOAT32, INT8
from graphconv.kernels.common.expression import ACTIVATIONS, Operand, apply, cast
from graphconv.kernels.common.strided import Strided, dense, dense_strides
from graphconv.kernels.epilogue import Chain, Frame, epilogue
from graphconv.problem.accuracy import deviation
from graphconv.problem.reference import reference
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose, emit_choice
from graphconv.selection.request import make_request, solver_named
from graphconv.solvers.chains import can_fuse
from graphconv.solvers.config import SolverConfig, frozen_variant, parse_solver_config
from graphconv.solvers.convolution import convolution_of
from tests.support import serial
from tests.support.convolutions import (
    LAYOUTS,
    integer_operands,
    make_problem,
    random_problem,
    run,
    run_with_chain,
)
from tests.support.hopper import hopper_target
from tests.support.markers import long

BACKENDS = [
    (None, "float32"),
    *(pytest.param(None, dtype, marks=long) for dtype in ("float16", "bfloat16", "float64")),
    *(pytest.param("portable", dtype, marks=long) for dtype in ("float32", "float16")),
    pytest.param("mma", "bfloat16", marks=long),
    *(pytest.param(name, "float16", marks=long) for name in ("wgmma", "wgmma_patch")),
    pytest.param("wgmma_f32", "float32", marks=long),
]


def gated(problem, rng):
    """max(y * a gate for each image and channel + an int8 mask for each pixel, a whole tensor)"""
    _, shape, dtype = problem.result
    channel = 1 if problem.layout[2] == "NCHW" else len(shape) - 1
    gate = [size if axis in (0, channel) else 1 for axis, size in enumerate(shape)]
    mask = [1 if axis == channel else size for axis, size in enumerate(shape)]
    kinds = ((gate, dtype), (mask, INT8), (shape, dtype))
    extras = [rng.integers(-4, 5, size).astype(kind) for size, kind in kinds]
    y, gate, mask, whole = (Operand(i, a.dtype) for i, a in enumerate([extras[0], *extras]))
    total = apply("add", apply("multiply", y, gate), cast(mask, dtype))
    return apply("maximum", apply("subtract", total, 3), whole), extras


def assert_gated(problem, choice, target, rng):
    operands = {name: np.sign(a) for name, a in integer_operands(problem, rng).items()}
    expression, extras = gated(problem, rng)
    got = run_with_chain(problem, choice, target, operands, expression, extras)
    gate, mask, whole = (array.astype(np.float64) for array in extras)
    want = np.maximum(reference(problem, *operands.values()) * gate + mask - 3, whole)
    limit = choice.solver.error_bound
    found = deviation(got, want if limit else want.astype(got.dtype))
    assert found.within(limit and max(limit, ml_dtypes.finfo(got.dtype).eps)), (
        f"{problem.command} with {choice.solution}"
    )


def every_variant(problem, target):
    request = make_request(problem, target, "winograd", None)
    for solver in request.solvers():
        for variant in solver.variants(request.conv, target):
            yield build(request, solver, SolverConfig(frozen_variant(variant)))


def configured(problem, target, solver, text):
    request = make_request(problem, target, (), None)
    return build(request, solver_named(solver), parse_solver_config(text))


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=long)])
def test_a_chain_reads_broadcast_operands_in_the_gemm(backend, dtype, layout):
    rng, target = np.random.default_rng(0), serial.target(backend=backend)
    for options in ({"groups": 2, "bias": True}, {"transposed": True, "stride": 2}):
        problem = make_problem(
            "forward", 3, 16, 48, (5, 7), (3, 2), dtype, layout=layout, **options
        )
        choice = choose(problem, target, solver="implicit_gemm")
        assert_gated(problem, choice, target, rng)
        assert_gated(problem, configured(problem, target, "implicit_gemm", "images=2"), target, rng)


@pytest.mark.parametrize(
    ("dtype", "count", "tile"),
    [
        ("bfloat16", 2, "rows=128,columns=96,consumers=2,resident=1"),
        pytest.param("float16", 1, "rows=128,columns=128,consumers=1,resident=2", marks=long),
        pytest.param("float16", 1, "rows=192,columns=256,consumers=3,resident=1", marks=long),
        pytest.param(
            "float16", 4, "rows=64,columns=32,consumers=1,resident=2,merges=1,splits=2", marks=long
        ),
    ],
)
def test_wgmma_reads_operands_like_its_result_in_packets(dtype, count, tile):
    rng, target = np.random.default_rng(count), hopper_target("wgmma")
    problem = make_problem("forward", 3, 16, 264, (5, 7), (3, 2), dtype, layout="NHWC", bias=True)
    choice = configured(problem, target, "implicit_gemm", f"backend=wgmma,{tile}")
    operands = {name: np.sign(a) for name, a in integer_operands(problem, rng).items()}
    extras = [rng.integers(-2, 3, problem.output_shape).astype(problem.dtype) for _ in range(count)]
    expression, want = Operand(0, problem.dtype), reference(problem, *operands.values())
    for i, extra in enumerate(extras):
        name = ("multiply", "subtract")[i % 2]
        expression = apply(name, expression, Operand(i + 1, problem.dtype))
        want = getattr(np, name)(want, extra.astype(np.float64))
    got = run_with_chain(problem, choice, target, operands, expression, extras)
    np.testing.assert_array_equal(got, want.astype(got.dtype))


@long
@pytest.mark.parametrize(("backend", "dtype"), [(None, "float32"), ("mma", "float16")])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3, 19, (6, 9), (3, 3)), {"padding": 1, "bias": True}),
        ((20, 20, (6, 9), (3, 3)), {"groups": 20, "activation": "relu"}),
        ((16, 16, (5, 6), (3, 3)), {"groups": 4}),
        ((8, 16, (4, 6), (1, 1)), {}),
        ((5, 3, (4, 3), (1, 1)), {"transposed": True, "stride": 2, "bias": True}),
    ],
)
def test_every_solver_ends_in_the_chain(backend, dtype, layout, sizes, options):
    rng, target = np.random.default_rng(1), serial.target(backend=backend)
    problem = make_problem("forward", 3, *sizes, dtype, layout=layout, **options)
    for choice in every_variant(problem, target):
        assert_gated(problem, choice, target, rng)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("is_wide", [False, pytest.param(True, marks=long)])
def test_the_parts_of_a_split_sum_end_in_the_chain(monkeypatch, backend, is_wide):
    if is_wide:
        monkeypatch.setattr(epilogue.Epilogue, "_is_wide", True)
    problem, target = (
        make_problem("forward", 2, 40, 3, (5, 7), (3, 3)),
        serial.target(backend=backend),
    )
    default = choose(problem, target, solver="implicit_gemm")
    config = SolverConfig(gemm=replace(default.gemms[0][1], splits=3))
    choice = build(make_request(problem, target, (), None), default.solver, config)
    assert len(choice.tasks.nodes) == 2
    assert_gated(problem, choice, target, np.random.default_rng(2))


def test_a_chain_that_hides_nan_follows_the_recomputation_of_joined_groups():
    problem = make_problem("forward", 1, 16, 16, (5, 6), (3, 3), "float16", groups=4, layout="NHWC")
    operands = integer_operands(problem, np.random.default_rng(3))
    operands["x"][0, 2, 2, 0] = np.nan
    y, target = Operand(0, FLOAT16), serial.target()
    expression = apply("where", apply("greater", y, 0), y, -1)
    choice = configured(problem, target, "implicit_gemm_nhwc", "join=4")
    got = run_with_chain(problem, choice, target, operands, expression, [])
    want = reference(problem, *operands.values())
    np.testing.assert_array_equal(got, np.where(want > 0, want, -1))


def test_bias_residual_and_relu_need_no_program_of_their_own():
    problem = make_problem("forward", 2, 3, 5, (4, 4), (1, 1))
    tensors = make_request(problem, serial.target(), (), None).tensors
    bias = Tensor("b", (5,), FLOAT32, Role.INPUT)
    residual = Tensor("r", problem.output_shape, FLOAT32, Role.INPUT)
    y, b, r = (Operand(i, FLOAT32) for i in range(3))
    total = apply("add", r, apply("add", y, b))
    views = (Strided(bias, (0, 1, 0, 0)), dense(residual))

    def epilogue_for(expression):
        assert can_fuse(problem, Chain(expression, views))
        return convolution_of(problem, tensors, Chain(expression, views)).epilogue

    assert epilogue_for(apply("relu", total)) == epilogue.Epilogue(bias, residual, relu=True)
    assert epilogue_for(apply("silu", total)).chain == Chain(apply("silu", y))
    twice = epilogue_for(apply("multiply", apply("add", y, b), y))
    assert (twice.bias, twice.operands[0].tensor) == (None, bias)
    assert not can_fuse(problem, Chain(cast(y, FLOAT16)))


def test_an_offset_tells_a_cell_of_a_slice():
    frame = Frame((3, 4, 5), (100, 1, 8), offset=2)
    operand = Strided(Tensor("gate", (3, 4), FLOAT32, Role.INPUT), (4, 1, 0), offset=1)
    assert frame.from_cell(operand, 2 + 2 * 100 + 3 + 4 * 8).offset == 1 + 2 * 4 + 3


@pytest.mark.parametrize("backend", [None, pytest.param("portable", marks=long)])
def test_images_may_be_slices_of_larger_tensors(backend):
    rng, target = np.random.default_rng(4), serial.target(backend=backend)
    for options in (
        {},
        {},
        {"taps": (1, 1), "rank": 2, "padding": 0},
        {"c": 4, "k": 4, "groups": 4},
    ):
        problem = random_problem(rng, "forward", **options)
        operands = integer_operands(problem, rng)
        for choice in every_variant(problem, target):
            if not choice.solver.error_bound:
                _assert_sliced(problem, choice, target, operands)


def _assert_sliced(problem, choice, target, operands):
    """x and y have three more channels before their own, and one after."""
    tasks, arrays = TaskGraph(), dict(operands)
    tasks.tensors.update(make_request(problem, target, (), None).tensors)
    tensors = dict(tasks.tensors)
    for name, layout in (("x", problem.layout[0]), ("y", problem.layout[2])):
        own = tensors[name]
        axis = 1 if layout == "NCHW" else len(own.shape) - 1
        widths = [(3, 1) if i == axis else (0, 0) for i in range(len(own.shape))]
        cells = operands["x"] if name == "x" else reference(problem, *operands.values())
        arrays[name] = np.pad(cells, widths, constant_values=np.nan)
        tasks.tensors[name] = replace(own, shape=arrays[name].shape)
        strides = dense_strides(arrays[name].shape)
        tensors[name] = Strided(tasks.tensors[name], strides, 3 * strides[axis])
    emit_choice(tasks, "", problem, choice, tensors, target)
    want = arrays.pop("y")
    where = f"{problem.command} with {choice.solution}"
    np.testing.assert_array_equal(run(problem, tasks, arrays), want, err_msg=where)


def _sigmoid(x):
    return math.exp(x) / (1 + math.exp(x)) if x < 0 else 1 / (1 + math.exp(-x))


MEANINGS = {
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "sigmoid": _sigmoid,
    "tanh": math.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (math.erfc(-x / math.sqrt(2)) / 2),
    "hard_swish": lambda x: x * (min(max(x + 3, 0), 6) / 6),
}


def hard_values(dtype):
    """Every magnitude, the range in which the functions bend, and what is not finite."""
    info = ml_dtypes.finfo(dtype)
    magnitudes = np.exp2(np.linspace(info.minexp, info.maxexp - 1, 500))
    special = [0, np.inf, -np.inf, np.nan, float(info.max), -float(info.max), 3, -3]
    return np.concatenate([special, magnitudes, -magnitudes, np.linspace(-20, 20, 1040)]).astype(
        dtype
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_gives_each_activation(activation):
    x = hard_values(np.dtype("float64"))
    problem = make_problem("forward", 1, 1, 1, x.shape, (1,), "float64", activation=activation)
    got = reference(problem, x.reshape(1, 1, -1), np.ones((1, 1, 1))).ravel()
    np.testing.assert_allclose(got, [MEANINGS[activation](v) for v in x.tolist()], rtol=1e-14)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize(
    "activation", [a if a == "gelu" else pytest.param(a, marks=long) for a in ACTIVATIONS]
)
def test_an_activation_is_within_the_types_rounding(backend, dtype, activation):
    options = {"layout": "NHWC", "activation": activation}
    problem = make_problem("forward", 1, 8, 16, (2048,), (1,), dtype, **options)
    x = np.zeros(problem.input_shape, problem.dtype)
    x[0, :, 0] = hard_values(problem.dtype)
    w = np.ones(problem.weight_shape, problem.dtype)
    choice = choose(problem, serial.target(backend=backend), solver="implicit_gemm")
    got = run(problem, choice.tasks, {"x": x, "w": w}).astype(np.float64)
    info = ml_dtypes.finfo(problem.dtype)
    # A 16-bit result is one rounding from its float32 value, and the others take a few.
    units = 0.6 if problem.dtype.itemsize == 2 else 4
    tiny = float(info.smallest_subnormal if problem.dtype == FLOAT16 else 128 * info.tiny)
    np.testing.assert_allclose(got, reference(problem, x, w), units * float(info.eps), tiny)
