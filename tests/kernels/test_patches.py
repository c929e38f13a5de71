"""The kernels on patches against the definition of a GEMM. Sizes cost them no compile."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.nvidia.patch.backend import BACKEND
from graphconv.kernels.gemm.nvidia.patch.sizes import STACKS, lanes
from graphconv.kernels.gemm.spec import Axis, Form, Phase
from graphconv.selection.choose import choose
from tests.support.convolutions import make_problem
from tests.support.devices import H100
from tests.support.gemm_cases import assert_exact, computed, expected, make_case, random_case
from tests.support.hopper import hopper_target
from tests.support.markers import long


@pytest.fixture
def target():
    return hopper_target("wgmma_patch")


def some_config(rng, case, target, columns, **fixed):
    """Any tile, stages and groups. An emulator compiles for each size of work-group."""
    gemm = case.gemm
    teams = {"workers": 2, "warp_groups": 1}
    if target.device.is_gpu:
        teams = {
            "workers": rng.integers(1, 9),
            "warp_groups": 1 if gemm.gathers else rng.integers(1, 4),
        }
    shapes = list(BACKEND.shapes(gemm, target, tuning=False))
    for _ in range(50):
        shape = shapes[rng.integers(len(shapes))]
        config = replace(shape, columns=columns, **{k: int(v) for k, v in teams.items()}, **fixed)
        if rng.random() < 0.3:
            config = replace(config, images=2, height=3, width=int(rng.integers(1, 12)))
        if BACKEND.accepts(gemm, target, config):
            return config
        teams["workers"] = max(teams["workers"] - 1, 2 // teams["warp_groups"], 1)
    return None


def check_random_cases(target, form, dtype, columns, count, **options):
    rng, checked = np.random.default_rng(columns), 0
    for index in range(count):
        phases = int(rng.integers(1, 5)) if form is Form.GATHER else 1
        case = random_case(rng, form, dtype, rank=1 + index % 3, phases=phases, **options)
        splits = 1 if form is Form.GATHER else 3
        if not BACKEND.refusal(case.gemm, target) and (
            config := some_config(rng, case, target, columns, splits=splits)
        ):
            assert_exact(BACKEND, case, target, config)
            checked += 1
    assert checked > count // 2


OPERANDS = {
    "slots": {"channel_unit": 8},
    "planar": {"channels": 13, "features": 21, "channels_last": (False,) * 3},
    "rgb": {"channels": 3, "features": 24},
}


@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("operands", OPERANDS)
def test_random_gemms_are_exact(target, form, operands):
    options = OPERANDS[operands] | {"epilogue": form is Form.GATHER}
    check_random_cases(target, form, BFLOAT16, 24, 12, **options)


@long
@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("columns", STACKS)
def test_every_width_is_exact(target, form, columns):
    check_random_cases(target, form, FLOAT16, columns, 8, channel_unit=8, features=136, channels=24)


def image_case(form, size, **sizes):
    window = {"axes": [Axis(size)] * 2, "phases": [Phase((size, size), (3, 3), (-1, -1))]}
    options = {"epilogue": True} if form is Form.GATHER else {"result_type": FLOAT32}
    return make_case(
        np.random.default_rng(0), form, BFLOAT16, batch=2, **window, **sizes, **options
    )


def test_a_filter_contiguous_along_its_features(target):
    case = image_case(Form.GATHER, 19, groups=2, channels=11, features=32)
    turned = case.gemm.filter.restrided(outer=1, group=32, channel=64, axes=(3 * 704, 704))
    case.gemm = replace(case.gemm, filter=turned)
    assert lanes(case.gemm).filter_transposed
    assert_exact(BACKEND, case, target, some_config(np.random.default_rng(0), case, target, 24))


@pytest.mark.parametrize("form", Form)
def test_small_groups_share_a_patch_and_keep_a_nan_apart(target, form):
    case = image_case(form, 17, groups=6, channels=8, features=16)
    config = some_config(np.random.default_rng(0), case, target, 24, groups=3)
    case.arrays["image"][48 * 40 + 9] = np.nan
    got, want = computed(BACKEND, case, target, config), expected(case)
    assert np.isnan(want).sum() == 9 * 16
    np.testing.assert_array_equal(got, want.astype(case.gemm.result.tensor.dtype).astype(float))


def test_a_work_group_has_its_registers_whatever_the_epilogue():
    for activation in (None, "silu"):
        options = {"padding": 1, "layout": "NHWC", "activation": activation}
        problem = make_problem("forward", 16, 24, 24, (160, 160), (3, 3), "float16", **options)
        (node,) = choose(problem, Target(H100)).tasks.nodes.values()
        assert node.kernel == "patch_gather"
        assert node.local_size[0] * int(dict(node.program.defines)["REGISTER_LIMIT"]) <= 65536
