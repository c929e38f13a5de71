"""The variants for tensor cores are graph rewrites, so any back end can check them."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.target import Target
from graphconv.problem.problem import DIRECTIONS
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request, solver_named
from graphconv.solvers.config import SolverConfig, frozen_variant
from tests.support import serial
from tests.support.convolutions import (
    assert_right,
    integer_operands,
    make_problem,
    random_problem,
    run,
    run_with_residual,
)
from tests.support.devices import H100

NHWC = solver_named("implicit_gemm_nhwc")
WITHOUT_PATCHES = Target(H100, excluded=frozenset({"wgmma_patch"}))


def hopper_variants(problem, solver):
    """The solver's graphs in the variants that it offers a Hopper, for the device at hand."""
    request = make_request(problem, serial.target(), (), None)
    for variant in solver.variants(request.conv, Target(H100)):
        if any(variant.get(name) for name in ("pad", "unfold", "planes", "join", "widen")):
            yield variant, build(request, solver, SolverConfig(frozen_variant(variant)))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_planes_of_14_by_14_need_no_transposes(direction):
    large = make_problem(direction, 128, 512, 256, (14, 14), (1, 1), "float16", layout="NCHW")
    assert {node.kind for node in choose(large, Target(H100)).tasks.nodes.values()} <= {
        "gemm",
        "reduce",
    }


def test_padded_and_unfolded_variants_are_exact():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(24):
        problem = random_problem(rng, dtype="float16")
        operands = integer_operands(problem, rng)
        for solver in (NHWC, solver_named("gemm_col2im")):
            if make_request(problem, Target(H100), (), None).refusal(solver) is None:
                for variant, choice in hopper_variants(problem, solver):
                    assert_right(problem, choice, operands)
                    seen.add((solver.name, problem.direction, "unfold" in variant))
    assert len(seen) >= 7


@pytest.mark.parametrize(
    ("solver", "direction", "stride"),
    [
        ("gemm_1x1", "forward", 1),
        ("gemm_1x1", "backward_data", 1),
        ("gemm_1x1_strided", "backward_data", 2),
        ("gemm_im2col", "forward", 2),
        ("gemm_im2col", "backward_weights", 2),
        ("gemm_col2im", "backward_data", 2),
        ("wrw_1x1", "backward_weights", 1),
        ("wrw_1x1", "backward_weights", 2),
    ],
)
def test_channels_first_1x1_reaches_wgmma_as_planes(solver, direction, stride):
    problem = make_problem(direction, 3, 24, 40, (8, 11), (1, 1), "float16", stride=stride)
    ((variant, choice),) = hopper_variants(problem, solver_named(solver))
    operands = integer_operands(problem, np.random.default_rng(2))
    assert_right(problem, choice, operands)
    config = SolverConfig(frozen_variant(variant))
    request = make_request(problem, serial.target(), (), None)
    assert_right(problem, build(request, choice.solver, replace(config, images=2)), operands)

    large = make_problem(direction, 128, 256, 512, (56, 56), (1, 1), "float16", stride=stride)
    on_hopper = build(make_request(large, Target(H100), (), None), choice.solver, config)
    assert [config.backend for _, config in on_hopper.gemms] == ["wgmma"]


@pytest.mark.parametrize(
    ("sizes", "stride", "dtype"),
    [
        ((9, 16), 2, "float16"),
        ((7, 6), (1, 3), "float32"),
        ((13,), 4, "bfloat16"),
        ((3, 5, 12), (2, 3, 2), "float32"),
    ],
)
def test_a_strided_1x1_gradient_is_spread_over_its_planes(sizes, stride, dtype):
    taps, options = (1,) * len(sizes), {"stride": stride, "groups": 2}
    problem = make_problem("backward_data", 5, 22, 6, sizes, taps, dtype, **options)
    choice = choose(problem, serial.target(backend="portable"), solver="gemm_col2im")
    assert {node.kernel for node in choice.tasks.nodes.values() if node.kind == "col2im"} == {
        "insert_zeros"
    }
    assert_right(problem, choice, integer_operands(problem, np.random.default_rng(6)))


@pytest.mark.parametrize("direction", ["forward", "backward_weights"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_unfolding_over_several_tiles(direction, layout):
    """With work-groups, and with the device's own GEMM, which costs no further compile."""
    options = {"stride": (2, 3), "padding": ((3, 1), (2, 4)), "layout": layout}
    problem = make_problem(direction, 3, 3, 10, (37, 260), (7, 6), "float16", **options)
    operands = integer_operands(problem, np.random.default_rng(3))
    config = SolverConfig(frozen_variant({"pad": 8, "unfold": 32}), images=2)
    own, grouped = (
        build(make_request(problem, serial.target(backend=backend), (), None), NHWC, config)
        for backend in (None, "portable")
    )
    unfolds = {name: node for name, node in grouped.tasks.nodes.items() if node.kind == "unfold"}
    assert len(unfolds) == (3 if direction == "forward" else 2)
    own.tasks.nodes.update(unfolds)
    assert_right(problem, own, operands)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_joined_groups_are_exact_and_keep_non_finite_values_apart(direction):
    rng = np.random.default_rng(4)
    for groups, c, k in [(16, 8, 8), (8, 1, 2), (6, 4, 12), (4, 2, 6)] * 2:
        sizes = {"groups": groups, "c": groups * c, "k": groups * k, "n": 3}
        problem = random_problem(rng, direction, "float16", **sizes)
        operands = integer_operands(problem, rng)
        joined = [choice for variant, choice in hopper_variants(problem, NHWC) if "join" in variant]
        assert_right(problem, joined[-1], operands)
        if direction == "backward_weights":
            continue
        image = next(iter(operands.values()))
        image.flat[rng.integers(image.size, size=6)] = [np.nan, np.inf, -np.inf] * 2
        want = run(
            problem, choose(problem, serial.target(), solver="implicit_gemm").tasks, operands
        )
        request = make_request(problem, serial.target(), (), None)
        sliced = build(request, NHWC, replace(joined[0].config, images=2))
        grouped = build(
            replace(request, target=serial.target(backend="portable")), NHWC, sliced.config
        )
        sliced.tasks.nodes["slice1.recompute_nans"] = grouped.tasks.nodes["slice1.recompute_nans"]
        np.testing.assert_array_equal(run(problem, sliced.tasks, operands), want)


def test_a_recomputed_cell_gets_its_addend():
    problem = make_problem("forward", 2, 16, 16, (5, 6), (3, 3), "bfloat16", groups=4, bias=True)
    rng = np.random.default_rng(5)
    operands = integer_operands(problem, rng)
    operands["x"][1, 0, 2, 2] = np.nan
    addend = rng.integers(-9, 10, problem.output_shape).astype(problem.dtype)
    request, results = make_request(problem, serial.target(), (), None), []
    for variant in ({"join": 4}, {}):
        choice = build(request, NHWC, SolverConfig(frozen_variant(variant)))
        got = run_with_residual(problem, choice, request.target, operands, addend)
        results.append(got.astype(np.float32))
    assert np.isnan(results[0]).sum() == 4 * 3 * 3
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_small_groups_reach_wgmma_joined(direction):
    options = {"groups": 32, "padding": 1, "layout": "NHWC"}
    problem = make_problem(direction, 128, 256, 256, (28, 28), (3, 3), "float16", **options)
    ((gemm, config),) = choose(problem, WITHOUT_PATCHES).gemms
    assert (config.backend, gemm.groups, gemm.channels) == ("wgmma", 4, 64)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("stride", [(4, 4), (3, 4), (5, 4)])
def test_windows_that_tile_a_row_are_taken_as_wide_pixels(direction, stride):
    options = {"stride": stride, "padding": (1, 0), "layout": "NHWC"}
    problem = make_problem(direction, 2, 3, 5, (13, 12), (4, 4), "float16", **options)
    widened = [choice for variant, choice in hopper_variants(problem, NHWC) if "widen" in variant]
    assert widened
    for choice in widened:
        assert all(12 in (gemm.channels, gemm.features) for gemm, _ in choice.gemms)
        assert_right(problem, choice, integer_operands(problem, np.random.default_rng(0)))


def test_an_unfolded_window_lets_no_neighbouring_nan_in():
    problem = make_problem("forward", 1, 3, 8, (9, 20), (7, 7), "float16", stride=2, padding=3)
    operands = integer_operands(problem, np.random.default_rng(1))
    operands["x"][0, 1, 4, 10] = np.nan
    want = np.zeros(problem.output_shape, bool)
    want[:, :, 1:4, 4:7] = True
    folds = [choice for variant, choice in hopper_variants(problem, NHWC) if "unfold" in variant]
    assert len(folds) == 2
    for choice in folds:
        np.testing.assert_array_equal(np.isnan(run(problem, choice.tasks, operands)), want)


@pytest.mark.parametrize("direction", ["forward", "backward_weights"])
def test_a_first_layer_reaches_wgmma_by_unfolding(direction):
    problem = make_problem(
        direction, 128, 3, 64, (224, 224), (7, 7), "float16", stride=2, padding=3
    )
    choice = choose(problem, WITHOUT_PATCHES, solver="implicit_gemm_nhwc")
    ((gemm, config),) = choice.gemms
    assert (config.backend, gemm.taps) == ("wgmma", (1, 1))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_odd_channel_counts_reach_wgmma_by_padding(direction, layout):
    problem = make_problem(direction, 64, 260, 308, (35, 35), (3, 3), "float16", layout=layout)
    assert [config.backend for _, config in choose(problem, Target(H100)).gemms] == ["wgmma"]
