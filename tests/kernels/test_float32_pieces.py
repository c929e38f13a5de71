"""float32 as three bfloat16 pieces keeps the promises of plain multiply-adds."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.gemm.nvidia.float32.exact import BACKEND, ExactConfig
from graphconv.kernels.gemm.spec import Axis, Form, Phase
from tests.support.gemm_cases import assert_exact, computed, expected, make_case, random_case
from tests.support.hopper import hopper_target
from tests.support.markers import long

SMALL = ExactConfig(rows=64, columns=64)
FINFO = np.finfo(np.float32)


@pytest.fixture
def target():
    return hopper_target("wgmma_f32")


def line_case(channels, size=10, taps=3):
    """All of these share one program."""
    sizes = {"batch": 1, "groups": 1, "channels": channels, "features": 6}
    window = {"axes": [Axis(size)], "phases": [Phase((size,), (taps,), (-(taps // 2),))]}
    return make_case(np.random.default_rng(0), Form.GATHER, FLOAT32, **sizes, **window)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=long) for n in range(4, 24))])
def test_random_gemms_are_exact_in_every_shape_of_tile(target, seed):
    rng = np.random.default_rng(seed)
    options = {"channel_unit": 1 if seed % 5 > 1 else 4, "most_channels": 150}
    options["channels_last"] = tuple(rng.random(3) < 0.5)
    if seed % 4 == 2:
        options |= {"phases": int(rng.integers(2, 5)), "epilogue": True}
    case = random_case(rng, list(Form)[seed % 2], rank=1 + seed // 2 % 3, **options)
    shapes = BACKEND.shapes(case.gemm, target, tuning=True)
    config = shapes[(seed + seed // 6) % len(shapes)]
    if seed % 4 == 3 or seed == 4:
        config = replace(config, splits=3, atomic=seed == 7)
    assert_exact(BACKEND, case, replace(target, offset_limit=0) if seed == 9 else target, config)


@pytest.mark.parametrize("size", [100, 250, 380, 440])
def test_balanced_work_groups_cut_tiles_anywhere(target, size):
    assert_exact(BACKEND, line_case(70, size), target, replace(SMALL, balanced=True, splits=2))


def test_a_pointwise_weight_gradient_can_swap_its_operands(target):
    sizes = {"batch": 3, "groups": 2, "channels": 13, "features": 70, "channels_last": (False,) * 3}
    window = {"axes": [Axis(24)], "phases": [Phase((24,), (1,), (0,))]}
    case = make_case(np.random.default_rng(0), Form.CORRELATE, FLOAT32, **sizes, **window)
    assert_exact(BACKEND, case, target, replace(SMALL, swap=True))


@pytest.mark.parametrize("image_bits", [1, 9, 12, 17, 23])
def test_integers_are_exact_while_their_products_add_up_to_less_than_2_to_the_24(
    target, image_bits
):
    case, rng = line_case(40, size=64, taps=1), np.random.default_rng(image_bits)
    image, weights = np.zeros((64, 40)), rng.integers(1, 2 ** (24 - image_bits), (6, 40))
    image[np.arange(64), rng.integers(40, size=64)] = rng.integers(
        -(2**image_bits), 2**image_bits, 64
    )
    case.arrays = {
        "image": image.astype(FLOAT32).ravel(),
        "filter": weights.astype(FLOAT32).ravel(),
    }
    assert_exact(BACKEND, case, target, SMALL)


@pytest.mark.parametrize("data", ["normal", "positive", 0.1, 1 / 3, 1 + 2**-8 - 2**-17 - 2**-23])
def test_a_long_sum_stays_well_within_the_limit(target, data):
    case, rng = line_case(4000), np.random.default_rng(1)
    draws = {"normal": rng.standard_normal, "positive": rng.random}
    draw = draws.get(data, lambda size: np.full(size, data))
    case.arrays = {name: draw(a.size).astype(FLOAT32) for name, a in case.arrays.items()}
    got, want = computed(BACKEND, case, target, SMALL), expected(case)
    assert np.abs(got - want).max() < 5e-7 * np.abs(want).max()


def test_the_bits_repeat_whichever_work_group_takes_a_tile(target):
    case, rng = line_case(200, size=400), np.random.default_rng(2)
    case.arrays = {name: rng.normal(size=a.size).astype(FLOAT32) for name, a in case.arrays.items()}
    targets = [
        replace(target, device=replace(target.device, compute_units=n)) for n in (1, 3, 3, 7)
    ]
    first, *others = (computed(BACKEND, case, each, SMALL) for each in targets)
    assert (first != expected(case)).any(), "the sums must round"
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize("operand", ["image", "filter"])
@pytest.mark.parametrize(
    ("value", "other"),
    [
        (FINFO.max, 1),
        (-FINFO.max, 2**-100),
        (FINFO.max, 2),
        (np.inf, 0.1),
        (-np.inf, 1),
        (np.inf, 0),
        (np.nan, 1),
        (FINFO.smallest_subnormal, 1),
        (FINFO.smallest_subnormal * 0x7ABCDF, 2**100),
        (FINFO.tiny * (1 + 2**-23), 1),
        (1.2345678e-20, 2**-70),
    ],
)
def test_an_extreme_value_gives_what_a_multiply_add_gives(target, operand, value, other):
    case = line_case(40, taps=1)
    for name, array in case.arrays.items():
        array[:] = 0 if name == operand else other
    case.arrays[operand][77] = value
    with np.errstate(all="ignore"):
        want = expected(case).astype(FLOAT32)
    np.testing.assert_array_equal(computed(BACKEND, case, target, SMALL), want)


def test_an_infinity_leaves_the_other_windows_exact(target):
    case = line_case(40, size=150)
    case.arrays["image"][[5, 4000]] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert np.isinf(expected(case)).any()
        assert_exact(BACKEND, case, target, SMALL)
