"""The CPU kernel for groups of a few channels, against the definition of a `Gemm`."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import FLOAT16, FLOAT32, INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.backend import BACKEND
from graphconv.kernels.gemm.cpu.blocks import core_of
from graphconv.kernels.gemm.cpu.groups import groups_config
from graphconv.kernels.gemm.spec import Axis, Form, Phase
from tests.support import serial
from tests.support.devices import AVX2_CPU
from tests.support.gemm_cases import assert_exact, computed, expected, make_case, random_case

FORMS = pytest.mark.parametrize("form", Form)


def config_for(gemm, target, splits=1):
    return groups_config(gemm, core_of(target.device, gemm.dtype), target, splits)


def target_of_width(width=8):
    target = serial.target()
    return replace(target, device=replace(target.device, vector_width=width))


def layer(form, *, size=9, taps=3, batch=2, groups=5, channels=8, channels_last=True):
    return make_case(
        np.random.default_rng(0),
        form,
        FLOAT32,
        batch=batch,
        groups=groups,
        channels=channels,
        features=8,
        axes=[Axis(size)] * 2,
        phases=[Phase((size,) * 2, (taps,) * 2, (-(taps // 2),) * 2)],
        channels_last=(channels_last,) * 3,
    )


@pytest.mark.parametrize(
    ("form", "dtype", "unit"),
    [
        *((form, *kind) for form in Form for kind in ((FLOAT32, 8), (FLOAT32, 16), (FLOAT16, 4))),
        (Form.GATHER, INT8, 8),
    ],
    ids=str,
)
def test_random_cases_are_exact(form, dtype, unit):
    rng, target, gathers = (
        np.random.default_rng(1),
        target_of_width(max(unit, 8)),
        form is Form.GATHER,
    )
    checked = 0
    while checked < 40:
        case = random_case(
            rng,
            form,
            dtype,
            rank=int(rng.integers(1, 4)),
            phases=int(rng.choice([1, 2, 9])) if gathers else 1,
            epilogue=gathers and rng.random() < 0.5,
            channels_last=(True, rng.random() < 0.5, True),
            groups=int(rng.integers(2, 20)),
            channels=int(rng.choice([2, 3, 4, 8, 11, 16])),
            features=unit * int(rng.choice([1, 3])),
        )
        splits = int(rng.choice([1, 3])) if dtype == FLOAT32 else 1
        if config := config_for(case.gemm, target, splits):
            fewer = replace(config, groups=int(rng.integers(1, config.groups + 1)))
            for each in (config, replace(fewer, rows=29) if gathers else fewer):
                assert_exact(BACKEND, case, target, each)
            checked += 1


@FORMS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_group(form, value):
    # Long enough for the sums to fold twice, with few enough terms for a GPU's local memory.
    case, target = layer(form, batch=24, taps=2), target_of_width()
    case.arrays = {name: abs(array) + 1 for name, array in case.arrays.items()}
    case.arrays["image"][40 * 11 + 13] = value
    assert 0 < (~np.isfinite(expected(case))).mean() < 0.2
    assert_exact(BACKEND, case, target, config_for(case.gemm, target))


def test_a_long_sum_of_positive_terms_stays_accurate():
    case = layer(Form.CORRELATE, size=112, taps=1, batch=32, groups=2, channels=2)
    rng, target = np.random.default_rng(2), target_of_width()
    case.arrays = {name: rng.random(a.size, np.float32) for name, a in case.arrays.items()}
    got = computed(BACKEND, case, target, config_for(case.gemm, target))
    np.testing.assert_allclose(got, expected(case), rtol=2e-7)


@FORMS
@pytest.mark.parametrize("channels_last", [True, False])
def test_it_is_chosen_only_for_channels_last(form, channels_last):
    gemm = layer(form, size=20, groups=32, channels_last=channels_last).gemm
    config = BACKEND.default_config(gemm, Target(AVX2_CPU), workspace=True)
    assert bool(config.groups) == channels_last
    assert BACKEND.accepts(gemm, Target(AVX2_CPU), config)
