"""The forms in which TF32 reaches Hopper's copy engine. Any back end can check their graphs."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.errors import SolverError
from graphconv.kernels.common.target import Target
from graphconv.problem.problem import DIRECTIONS
from graphconv.selection.candidates import build
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request, solver_named
from graphconv.solvers.config import SolverConfig, frozen_variant
from tests.support import serial
from tests.support.convolutions import assert_right, integer_operands, make_problem, random_problem
from tests.support.devices import A100, H100

NHWC = solver_named("implicit_gemm_nhwc")


def tf32_choices(problem, solver, target, **config):
    request = make_request(problem, target, "tf32", None)
    for variant in solver.tf32_variants(request.conv):
        settings = SolverConfig(frozen_variant(variant), tf32=1, **config)
        yield variant, build(request, solver, settings)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_variant_is_exact(direction):
    rng, seen = np.random.default_rng(0), set()
    for index in range(10):
        problem = random_problem(rng, direction)
        operands = integer_operands(problem, rng)
        for variant, choice in tf32_choices(problem, NHWC, serial.target(), images=index % 2 * 3):
            assert_right(problem, choice, operands)
            seen.update(variant)
    assert "depth_last" in seen
    assert direction == "backward_weights" or {"in_place", "merge", "unfold"} <= seen


@pytest.mark.parametrize(("pixels", "stride"), [((6, 6), 1), ((7, 5), 2)])
def test_a_channels_first_1x1_weight_gradient_needs_no_transpose(pixels, stride):
    problem = make_problem("backward_weights", 3, 24, 40, pixels, (1, 1), stride=stride)
    solver = solver_named("wrw_1x1")
    ((_, choice),) = tf32_choices(problem, solver, serial.target())
    assert_right(problem, choice, integer_operands(problem, np.random.default_rng(1)))

    large = make_problem("backward_weights", 128, 256, 512, (56, 56), (1, 1), stride=stride)
    ((_, choice),) = tf32_choices(large, solver, Target(H100))
    assert [config.backend for _, config in choice.gemms] == ["wgmma"]
    assert all(node.kind != "transpose" for node in choice.tasks.nodes.values())


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_large_3x3_is_rounded_only_if_tf32_is_allowed(direction, layout):
    problem = make_problem(direction, 128, 256, 256, (14, 14), (3, 3), padding=1, layout=layout)
    for allow, backends in (("tf32", ("wgmma", "wgmma_tf32")), ((), ("wgmma_f32",))):
        choice = choose(problem, Target(H100), allow=allow)
        ((gemm, config),) = choice.gemms
        assert (gemm.tf32, config.backend in backends) == (bool(allow), True)
        again = choose(problem, Target(H100), solver=choice.solution, allow=allow)
        assert again.solution == choice.solution


def test_the_variants_are_refused_where_they_cannot_pay():
    problem = make_problem("backward_weights", 8, 16, 16, (9, 9), (3, 3))
    found = choose(problem, Target(H100), solver="implicit_gemm_nhwc").solution
    for device, config in ((H100, "depth_last=1"), (A100, "depth_last=1,tf32=1")):
        with pytest.raises(SolverError, match="no variant"):
            choose(problem, Target(device), solver=replace(found, config=config))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("direction", "dtype"),
    [("forward", "int8"), ("backward_data", "bfloat16"), ("backward_weights", "bfloat16")],
)
def test_the_copies_give_a_cpus_dot_products_whole_words(direction, dtype, layout):
    problem = make_problem(direction, 3, 5, 7, (6, 5), (3, 2), dtype, stride=2, layout=layout)
    target = serial.target(backend="cpu", emulates_dot_products=True)
    if target.device.is_gpu:
        pytest.skip("the twins are for CPUs")
    request, solver = make_request(problem, target, (), None), solver_named("implicit_gemm_nhwc")
    variants = [v for v in solver.variants(request.conv, target) if v.get("depth_last")]
    assert variants
    for variant in variants:
        choice = build(request, solver, SolverConfig(frozen_variant(variant)))
        gemms = [node for node in choice.tasks.nodes.values() if node.kind == "gemm"]
        assert all(dict(node.program.defines)["INPUT"] in ("i8x4", "bf16x2") for node in gemms)
        assert_right(problem, choice, integer_operands(problem, np.random.default_rng(0)))
