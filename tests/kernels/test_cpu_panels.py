"""The CPU kernel that reads a packed filter, against the definition of a `Gemm`."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8
from graphconv.kernels.gemm.cpu.backend import BACKEND
from graphconv.kernels.gemm.cpu.blocks import FOLD_SLICES, CpuConfig, core_of
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.kernels.gemm.spec import Form
from tests.kernels.test_cpu_gemm import layer
from tests.support import serial
from tests.support.gemm_cases import assert_exact, computed, expected, graph_of, random_case
from tests.support.markers import long


def in_panels(target, rows, depth, panels=1, dtype=FLOAT32):
    columns = panels * core_of(target.device, dtype).tile_columns
    return CpuConfig(rows=rows, columns=columns, depth=depth, panels=True)


def check_random_cases(count, dtype, target, words=1):
    rng = np.random.default_rng(7)
    for _ in range(count):
        case = random_case(
            rng,
            Form.GATHER,
            dtype,
            rank=int(rng.integers(1, 4)),
            phases=int(rng.choice([1, 1, 2, 9])),
            epilogue=rng.random() < 0.5,
            channels_last=(*((rng.random(2) < 0.7) | (words > 1)), True),
            channel_unit=words,
            features=int(rng.integers(16, 150)),
        )
        if dtype == INT8:
            for name in ("image", "filter"):
                case.arrays[name] = rng.integers(-128, 128, case.arrays[name].size, INT8)
        default = next(config for config in BACKEND.configs(case.gemm, target) if config.panels)
        any_blocks = in_panels(target, *map(int, rng.integers(1, (20, 64, 3))), dtype=dtype)
        for config in (default, any_blocks):
            assert_exact(BACKEND, case, target, config)


@pytest.mark.parametrize(
    ("dtype", "count"), [(FLOAT32, 60), pytest.param(FLOAT64, 15, marks=long)], ids=str
)
def test_random_cases_are_exact(dtype, count):
    check_random_cases(count, dtype, serial.target())


@pytest.mark.parametrize(
    "emulated", [True, pytest.param(False, marks=long)], ids=["twin", "instruction"]
)
@pytest.mark.parametrize("dtype", [BFLOAT16, INT8], ids=str)
def test_dot_products_of_words_are_exact(dtype, emulated):
    target = serial.target(emulates_dot_products=emulated)
    if not (dot := dot_product(dtype, target)):
        pytest.skip("this device lacks the instruction")
    check_random_cases(15, dtype, target, dot.channels)


@pytest.mark.parametrize(("width", "local_kib"), [pytest.param(8, 512, marks=long), (4, 32)])
def test_other_vector_widths_and_small_local_memory(width, local_kib):
    target = serial.target()
    device = replace(target.device, vector_width=width, local_bytes=local_kib * 1024)
    check_random_cases(15, FLOAT32, replace(target, device=device))


@pytest.mark.parametrize("slices", [0, 1, 2, FOLD_SLICES + 1, FOLD_SLICES + 2])
def test_no_slice_is_lost_where_the_sums_fold(slices):
    case, target = (
        layer(Form.GATHER, True, size=3, taps=1, channels=FOLD_SLICES + slices),
        serial.target(),
    )
    assert_exact(BACKEND, case, target, in_panels(target, 12, 1))


@pytest.mark.parametrize("stride", [1, 2])
def test_nan_in_the_image_stays_in_its_windows(stride):
    case, target = layer(Form.GATHER, True, stride=stride, channels=5), serial.target()
    case.arrays["image"][::131] = np.nan
    assert 0.05 < np.isnan(expected(case)).mean() < 0.5
    assert_exact(BACKEND, case, target, in_panels(target, 24, 32))


@pytest.mark.parametrize("period", [1, 3])
def test_terms_that_repeat_are_summed_accurately(period):
    case, target = layer(Form.GATHER, True, size=17, channels=100), serial.target()
    for scale in (0.1, 0.3, 0.7, 0.9):
        values = np.float32(scale * np.array([1, 1.7, 2.3][:period]))
        case.arrays = {name: np.resize(values, a.size) for name, a in case.arrays.items()}
        depth = min(256, core_of(target.device, FLOAT32).max_lanes)
        got = computed(BACKEND, case, target, in_panels(target, 24, depth))
        np.testing.assert_allclose(got, expected(case), rtol=1e-6)


def test_the_packing_is_the_same_for_any_batch_size_and_stride():
    target, launches = serial.target(), set()
    for shape in ({}, {"batch": 9}, {"size": 30}, {"stride": 2}):
        gemm = replace(layer(Form.GATHER, True, channels=130, **shape).gemm, constant_filter=True)
        config = BACKEND.default_config(gemm, target, workspace=False)
        pack, _ = graph_of(BACKEND, gemm, target, config).nodes.values()
        launches.add((pack.global_size, *(value.tobytes() for value in pack.arguments[2:])))
    assert len(launches) == 1
