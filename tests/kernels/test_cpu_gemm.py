"""The CPU back end's kernel, against the definition of a `Gemm`."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.gemm.cpu.backend import BACKEND
from graphconv.kernels.gemm.cpu.blocks import FOLD_SLICES, CpuConfig, core_of
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.kernels.gemm.cpu.product import product_of
from graphconv.kernels.gemm.spec import Axis, Form, Phase
from graphconv.scheduler.plan.tasks import Role, Tensor
from tests.support import serial
from tests.support.gemm_cases import (
    assert_exact,
    computed,
    expected,
    graph_of,
    make_case,
    random_case,
)

LAYOUTS = pytest.mark.parametrize("channels_last", [True, False], ids=["NHWC", "NCHW"])
FORMS = pytest.mark.parametrize("form", Form)


def random_config(rng, gemm, target, **fixed):
    """Blocks of any size, so that small cases have many blocks, slices and ragged edges."""
    while True:
        sizes = {name: int(rng.integers(1, 130)) for name in ("rows", "columns", "depth")}
        config = CpuConfig(**sizes, transposed=bool(rng.integers(2)), **fixed)
        if BACKEND.accepts(gemm, target, config):
            return config


def check_random_cases(seed, count, form, dtype, target, **options):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        gathers = form is Form.GATHER
        case = random_case(
            rng,
            form,
            dtype,
            rank=int(rng.integers(1, 4)),
            phases=int(rng.choice([1, 1, 2, 9])) if gathers else 1,
            epilogue=gathers and rng.random() < 0.5,
            channels_last=tuple(rng.random(3) < rng.choice([0, 0.5, 1])),
            channel_unit=int(rng.choice([1, 8])),
            **options,
        )
        default = BACKEND.default_config(case.gemm, target, workspace=False)
        for config in (default, random_config(rng, case.gemm, target)):
            assert_exact(BACKEND, case, target, config)


def layer(form, channels_last, *, size=9, taps=3, stride=1, batch=2, channels=16, features=24):
    padding = taps // 2
    positions = (size + 2 * padding - taps) // stride + 1
    return make_case(
        np.random.default_rng(0),
        form,
        FLOAT32,
        batch=batch,
        groups=1,
        channels=channels,
        features=features,
        axes=[Axis(size, stride)] * 2,
        phases=[Phase((positions,) * 2, (taps,) * 2, (-padding,) * 2)],
        channels_last=(channels_last,) * 3,
    )


@FORMS
def test_random_float32_cases_are_exact(form):
    check_random_cases(1, 150, form, FLOAT32, serial.target())


@FORMS
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT64, INT8], ids=str)
def test_other_types_are_exact(form, dtype):
    check_random_cases(2, 25, form, dtype, serial.target())


@pytest.mark.parametrize("emulated", [True, False], ids=["twin", "instruction"])
@pytest.mark.parametrize("dtype", [BFLOAT16, INT8], ids=str)
def test_dot_products_of_words_are_exact(dtype, emulated):
    rng, target = np.random.default_rng(6), serial.target(emulates_dot_products=emulated)
    if not (dot := dot_product(dtype, target)):
        pytest.skip("this device lacks the instruction")
    for _ in range(40):
        options = {"rank": int(rng.integers(1, 4)), "phases": int(rng.choice([1, 1, 4]))}
        options |= {"channels_last": (True, True, rng.random() < 0.7), "epilogue": True}
        options |= {"most_channels": int(rng.choice([40, 160])), "channel_unit": dot.channels}
        case = random_case(rng, Form.GATHER, dtype, **options)
        if dtype == INT8:
            for name in ("image", "filter"):
                case.arrays[name] = rng.integers(-128, 128, case.arrays[name].size, INT8)
        default = BACKEND.default_config(case.gemm, target, workspace=False)
        for config in (default, random_config(rng, case.gemm, target)):
            (node,) = graph_of(BACKEND, case.gemm, target, config).nodes.values()
            assert config.groups or ("INPUT", dot.word) in node.program.defines
            assert_exact(BACKEND, case, target, config)


@FORMS
@pytest.mark.parametrize(("width", "local_kib"), [(16, 32), (4, 32)])
def test_other_vector_widths_and_small_local_memory(form, width, local_kib):
    target = serial.target()
    device = replace(target.device, vector_width=width, local_bytes=local_kib * 1024)
    check_random_cases(3, 30, form, FLOAT32, replace(target, device=device), most_channels=80)


@FORMS
@pytest.mark.parametrize(
    ("dtype", "atomic"), [(FLOAT32, False), (FLOAT32, True), (FLOAT16, True)], ids=str
)
def test_split_parts_add_up(form, dtype, atomic):
    rng, target = np.random.default_rng(4), serial.target()
    for splits in (2, 3, 7, 40):
        case = random_case(rng, form, dtype, channels_last=(splits % 2 == 0,) * 3)
        config = random_config(rng, case.gemm, target, splits=splits, atomic=atomic)
        assert_exact(BACKEND, case, target, config)


@FORMS
@LAYOUTS
@pytest.mark.parametrize(
    "shape",
    [
        {"size": 14, "channels": 70, "features": 150},
        {"size": 30, "taps": 7, "stride": 2, "channels": 3},
        {"size": 20, "taps": 1, "channels": 300, "features": 40},
    ],
    ids=["3x3", "stem", "1x1"],
)
def test_every_tuning_candidate_is_exact(form, channels_last, shape):
    case, target = layer(form, channels_last, **shape), serial.target()
    for config in BACKEND.configs(case.gemm, target):
        assert_exact(BACKEND, case, target, config)


@pytest.mark.parametrize("slices", [0, 1, 2, FOLD_SLICES + 1, FOLD_SLICES + 2])
def test_no_slice_is_lost_where_the_sums_fold(slices):
    case = layer(Form.GATHER, True, size=3, taps=1, channels=FOLD_SLICES + slices)
    assert_exact(BACKEND, case, serial.target(), CpuConfig(rows=12, columns=16, depth=1))


@FORMS
@pytest.mark.parametrize("transposed", [False, True])
def test_image_views_may_overlap_and_start_anywhere(form, transposed):
    case, target = layer(form, True), serial.target()
    tensor = Tensor("image", (60,), FLOAT32, Role.INPUT)
    case.gemm = replace(case.gemm, image=Strided(tensor, (2, 0, 1, 3, 2), offset=2))
    case.arrays["image"] = case.arrays["image"][:60]
    config = CpuConfig(rows=24, columns=32, depth=32, transposed=transposed)
    assert_exact(BACKEND, case, target, config)


@LAYOUTS
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_nan_in_the_image_stays_in_its_windows(channels_last, stride, transposed):
    case = layer(Form.GATHER, channels_last, stride=stride, channels=5)
    case.arrays["image"][::131] = np.nan
    assert 0.05 < np.isnan(expected(case)).mean() < 0.5
    config = CpuConfig(rows=24, columns=32, depth=32, transposed=transposed)
    assert_exact(BACKEND, case, serial.target(), config)


def test_a_long_sum_of_positive_terms_stays_accurate():
    case = layer(Form.CORRELATE, True, size=112, taps=1, batch=128, channels=2, features=2)
    rng, target = np.random.default_rng(5), serial.target()
    case.arrays = {name: rng.random(a.size, np.float32) for name, a in case.arrays.items()}
    config = BACKEND.default_config(case.gemm, target, workspace=False)
    np.testing.assert_allclose(computed(BACKEND, case, target, config), expected(case), rtol=1e-6)


@FORMS
@LAYOUTS
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("period", [1, 3])
def test_terms_that_repeat_are_summed_accurately(form, channels_last, transposed, period):
    case = layer(form, channels_last, size=17, channels=100)
    depth = min(256, core_of(serial.target().device, FLOAT32).max_lanes)
    config = CpuConfig(rows=24, columns=32, depth=depth, transposed=transposed)
    assert BACKEND.accepts(case.gemm, serial.target(), config)
    for scale in (0.1, 0.3, 0.7, 0.9):
        values = np.float32(scale * np.array([1, 1.7, 2.3][:period]))
        case.arrays = {name: np.resize(values, a.size) for name, a in case.arrays.items()}
        got = computed(BACKEND, case, serial.target(), config)
        np.testing.assert_allclose(got, expected(case), rtol=1e-6)


@pytest.mark.parametrize("batch", [2, 7])
@pytest.mark.parametrize("channels", [128, 300])
def test_tiles_of_padding_alone_are_left_out_safely(batch, channels):
    case, target = layer(Form.GATHER, True, size=7, batch=batch, channels=channels), serial.target()
    assert product_of(case.gemm, transposed=False, width=8).skips_padding
    for config in BACKEND.configs(case.gemm, target):
        assert_exact(BACKEND, case, target, config)
