"""The CPU kernel for weight gradients that reads one operand in place."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64
from graphconv.kernels.gemm.cpu.backend import BACKEND
from graphconv.kernels.gemm.cpu.blocks import FOLD_SLICES, CpuConfig
from graphconv.kernels.gemm.spec import Form
from tests.kernels.test_cpu_gemm import LAYOUTS, layer
from tests.support import serial
from tests.support.gemm_cases import assert_exact, computed, expected, random_case
from tests.support.markers import long


def check_random_cases(count, dtype, target):
    rng = np.random.default_rng(8)
    for _ in range(count):
        case = random_case(
            rng,
            Form.CORRELATE,
            dtype,
            rank=int(rng.integers(1, 4)),
            channels_last=tuple(rng.random(3) < rng.choice([0, 0.5, 1])),
            most_channels=int(rng.choice([7, 40, 100])),
        )
        configs = [next(each for each in BACKEND.configs(case.gemm, target) if each.in_place)]
        while len(configs) < 3:
            rows, columns, depth = map(int, rng.integers(1, (130, 65, 130)))
            config = CpuConfig(rows=rows, columns=columns, depth=depth, in_place=True)
            config = replace(
                config, transposed=len(configs) == 1, splits=int(rng.choice([1, 1, 7]))
            )
            config = replace(config, atomic=config.splits > 1 and rng.random() < 0.5)
            configs += [config] * BACKEND.accepts(case.gemm, target, config)
        for config in configs:
            assert_exact(BACKEND, case, target, config)


@pytest.mark.parametrize(
    ("dtype", "count"), [(FLOAT32, 60), pytest.param(FLOAT64, 40, marks=long)], ids=str
)
def test_random_cases_are_exact(dtype, count):
    check_random_cases(count, dtype, serial.target())


@long
@pytest.mark.parametrize(("width", "local_kib"), [(16, 32), (8, 512), (4, 32)])
def test_other_vector_widths_and_small_local_memory(width, local_kib):
    target = serial.target()
    device = replace(target.device, vector_width=width, local_bytes=local_kib * 1024)
    check_random_cases(60, FLOAT32, replace(target, device=device))


@pytest.mark.parametrize("slices", [0, 1, 2, FOLD_SLICES + 1, FOLD_SLICES + 2])
def test_no_slice_is_lost_where_the_sums_fold(slices):
    case = layer(Form.CORRELATE, True, size=1, batch=FOLD_SLICES + slices, channels=9)
    config = CpuConfig(rows=4, columns=4, depth=1, in_place=True)
    assert_exact(BACKEND, case, serial.target(), config)


@LAYOUTS
@pytest.mark.parametrize("channels", [5, 9])
def test_nan_in_the_image_reaches_only_its_own_weights(channels_last, channels):
    case = layer(Form.CORRELATE, channels_last, size=8, stride=2, channels=channels)
    case.arrays["image"][::131] = np.nan
    assert 0.05 < np.isnan(expected(case)).mean() < 0.6
    config = CpuConfig(rows=4, columns=4, depth=32, in_place=True)
    assert_exact(BACKEND, case, serial.target(), config)


@LAYOUTS
@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("period", [1, 3])
def test_terms_that_repeat_are_summed_accurately(channels_last, channels, period):
    case = layer(Form.CORRELATE, channels_last, size=60, channels=channels)
    target = serial.target()
    configs = [config for config in BACKEND.configs(case.gemm, target) if config.in_place]
    assert configs
    for scale in (0.1, 0.3, 0.7, 0.9):
        values = np.float32(scale * np.array([1, 1.7, 2.3][:period]))
        case.arrays = {name: np.resize(values, a.size) for name, a in case.arrays.items()}
        want = expected(case)
        for config in configs:
            np.testing.assert_allclose(computed(BACKEND, case, target, config), want, rtol=1e-6)
