"""The GPU back ends against the definition of a GEMM. Off NVIDIA, tensor cores are emulated."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu import portable
from graphconv.kernels.gemm.nvidia import mma
from graphconv.kernels.gemm.nvidia.float32 import tf32
from graphconv.kernels.gemm.nvidia.wgmma import backend as wgmma
from graphconv.kernels.gemm.nvidia.wgmma import sizes
from graphconv.kernels.gemm.spec import Axis, Form, Phase
from tests.support import devices, serial
from tests.support.gemm_cases import (
    assert_exact,
    computed,
    expected,
    graph_of,
    make_case,
    random_case,
)

BACKENDS = {module.BACKEND.name: module.BACKEND for module in (portable, mma, wgmma, tf32)}
TYPES = {
    "portable": [FLOAT32, FLOAT16, FLOAT32, BFLOAT16, FLOAT64, FLOAT32, INT8],
    "mma": [FLOAT16, FLOAT32, BFLOAT16, FLOAT16, FLOAT32],
    "wgmma": [FLOAT16, FLOAT16, BFLOAT16],
    "wgmma_tf32": [FLOAT32],
}
every_backend = pytest.mark.parametrize("name", BACKENDS)


def target_for(name, **overrides):
    target = serial.target(backend=name, **overrides)
    if "wgmma" in name and target.device.is_gpu and target.device.compute_capability != (9, 0):
        pytest.skip("this GPU has no wgmma, and too little local memory to emulate it")
    return target


def default(name, case, target):
    case.gemm = replace(case.gemm, tf32=case.gemm.tf32 or name == "wgmma_tf32")
    assert BACKENDS[name].refusal(case.gemm, target) is None
    return BACKENDS[name].default_config(case.gemm, target, workspace=True)


def one_axis(name, form, *, size, taps, origin=0, channels=8, features=8, batch=1, **options):
    phase = Phase((size - taps + 1 - 2 * origin,), (taps,), (origin,))
    counts = {"batch": batch, "groups": 1, "channels": channels, "features": features}
    rng = np.random.default_rng(size)
    return make_case(
        rng, form, TYPES[name][0], axes=[Axis(size)], phases=[phase], **counts, **options
    )


@every_backend
@pytest.mark.parametrize("seed", range(16))
def test_random_gemms_are_exact_in_every_shape_of_tile(name, seed):
    rng, backend = np.random.default_rng(seed), BACKENDS[name]
    target = target_for(name, offset_limit=0 if seed % 5 == 4 else 2**31 - 1)
    dtype, rank = TYPES[name][seed % len(TYPES[name])], 1 + seed // 2 % 3
    options = {"channel_unit": 1 if seed % 5 > 2 else 8, "most_channels": 150}
    if name == "wgmma":
        options |= {"channel_multiple": 8} | ({"groups": 1} if rank == 3 else {})
        options["channels_last"] = (True, seed % 8 != 1, seed % 8 != 0)
    else:
        options["channels_last"] = tuple(rng.random(3) < 0.5)
    if seed % 4 == 2:
        options |= {"phases": int(rng.integers(1, 5)), "epilogue": True}
    case = random_case(rng, list(Form)[seed % 2], dtype, rank=rank, **options)
    case.gemm = replace(case.gemm, tf32="mma" in name)
    assert backend.refusal(case.gemm, target) is None
    shapes = backend.shapes(case.gemm, target, tuning=True)
    valid = [shape for shape in shapes if backend.accepts(case.gemm, target, shape)]
    config = valid[seed % len(valid)]
    if seed % 4 == 3 or seed == 4:
        config = replace(config, splits=3, atomic=seed == 7)
    assert_exact(backend, case, target, config)


@every_backend
def test_a_filter_contiguous_along_its_features(name):
    case = random_case(np.random.default_rng(1), Form.GATHER, TYPES[name][0], channel_unit=8)
    gemm = case.gemm
    swapped = gemm.filter.restrided(
        outer=1, channel=gemm.features, group=gemm.features * gemm.channels
    )
    per_tap = swapped.group * gemm.groups
    case.gemm = replace(gemm, filter=swapped.restrided(axes=(per_tap * gemm.taps[1], per_tap)))
    target = target_for(name)
    assert_exact(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))


@every_backend
@pytest.mark.parametrize("form", Form)
def test_more_padded_taps_than_a_mask_has_bits(name, form):
    case, target = one_axis(name, form, size=50, taps=33, origin=-16, batch=2), target_for(name)
    assert_exact(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))


@pytest.mark.parametrize("name", ["portable", "mma", "wgmma_tf32"])
@pytest.mark.parametrize("form", Form)
def test_vectors_along_positions(name, form):
    layout = {"channels_last": (False,) * 3}
    case = one_axis(name, form, size=24, taps=1, channels=13, features=70, batch=7, **layout)
    assert portable.BACKEND.walks(case.gemm).image.vector > 1
    target = target_for(name)
    assert_exact(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))


@pytest.mark.parametrize("columns", [32, 96])
def test_tiles_that_end_within_a_block_of_columns(columns):
    case = one_axis(
        "wgmma", Form.GATHER, size=150, taps=1, channels=72, features=104, epilogue=True
    )
    config = wgmma.WgmmaConfig(rows=64, columns=columns, consumers=1, resident=2)
    assert_exact(wgmma.BACKEND, case, target_for("wgmma"), config)


@pytest.mark.parametrize(("size", "features"), [(1, 8), (63, 64), (65, 40), (197, 72)])
def test_boxes_that_are_trimmed_or_moved_back(size, features):
    case = one_axis(
        "wgmma", Form.GATHER, size=size, taps=1, channels=392, features=features, epilogue=True
    )
    config = wgmma.WgmmaConfig(rows=128, columns=64, consumers=2, resident=2)
    assert_exact(wgmma.BACKEND, case, target_for("wgmma"), config)


@pytest.mark.parametrize("channels", [8, 32])
def test_few_channels_take_half_lines(channels):
    case = one_axis("wgmma", Form.GATHER, size=150, taps=3, origin=-1, channels=channels, batch=2)
    target = target_for("wgmma")
    assert_exact(wgmma.BACKEND, case, target, replace(default("wgmma", case, target), splits=1))


@every_backend
@pytest.mark.parametrize(("features", "channels_last"), [(72, True), (13, True), (13, False)])
def test_bias_addend_and_relu(name, features, channels_last):
    options = {"channels_last": (True, True, channels_last), "epilogue": True}
    case = one_axis(name, Form.GATHER, size=70, taps=3, features=features, batch=2, **options)
    target = target_for(name)
    assert_exact(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))


@pytest.mark.parametrize("form", Form)
def test_work_items_copy_lines_that_are_aligned_to_half_a_packet(form):
    case = one_axis("wgmma", form, size=70, taps=1, channels=100, features=76)
    target = target_for("wgmma")
    config = wgmma.WgmmaConfig(rows=64, columns=128, consumers=1, resident=2)
    assert not sizes.facts(case.gemm).suits_engine
    assert_exact(wgmma.BACKEND, case, target, config)


@pytest.mark.parametrize("form", Form)
def test_one_launch_adds_a_split_s_parts_whatever_the_workspace_held(form):
    options = {"channels": 136, "features": 72, "epilogue": form is Form.GATHER}
    case, target = one_axis("wgmma", form, size=200, taps=2, **options), target_for("wgmma")
    config = wgmma.WgmmaConfig(rows=64, columns=64, consumers=1, resident=2, merges=True, splits=3)
    assert_exact(wgmma.BACKEND, case, target, config)
    tasks = graph_of(wgmma.BACKEND, case.gemm, target, config)
    (node,), result = tasks.nodes.values(), case.gemm.result.tensor.name
    tasks.add(replace(node, name="again"))  # on the counters that the first launch left
    rng = np.random.default_rng(0)
    arrays = {key: rng.normal(size=a.size).astype(a.dtype) for key, a in case.arrays.items()}
    size = tasks.tensors["gemm_parts"].size
    leftovers = np.zeros(size), rng.integers(256, size=size), np.arange(size) % 8 == 0
    first, *others = (serial.run(tasks, arrays | {"gemm_parts": old})[result] for old in leftovers)
    assert np.isfinite(first).all()
    assert all(other.tobytes() == first.tobytes() for other in others)


def test_resident_work_groups_take_several_tiles():
    target = target_for("wgmma")
    target = replace(target, device=replace(target.device, compute_units=1))
    case = one_axis("wgmma", Form.GATHER, size=700, taps=3, origin=-1, channels=200, features=72)
    assert_exact(wgmma.BACKEND, case, target, replace(default("wgmma", case, target), splits=1))


@pytest.mark.parametrize(
    ("name", "terms", "limit"), [("portable", 400_000, 1e-6), ("mma", 100_000, 2e-4)]
)
def test_an_unsplit_long_sum_keeps_its_precision_and_its_infinity(name, terms, limit):
    case = one_axis(name, Form.CORRELATE, size=terms, taps=1, result_type=FLOAT32)
    rng, target = np.random.default_rng(0), target_for(name)
    case.arrays = {key: rng.random(a.size).astype(a.dtype) for key, a in case.arrays.items()}
    case.arrays["grid"][0] = np.inf
    shapes = BACKENDS[name].shapes(case.gemm, target, tuning=False)
    config = min(shapes, key=lambda shape: shape.rows * shape.columns)
    got, want = computed(BACKENDS[name], case, target, config), expected(case)
    assert np.isposinf(want).sum() == 8
    np.testing.assert_allclose(got, want, rtol=limit)


@pytest.mark.parametrize("name", ["mma", "wgmma", "wgmma_tf32"])
def test_tf32_is_opt_in(name):
    gemm = one_axis("portable", Form.GATHER, size=9, taps=1).gemm
    assert BACKENDS[name].refusal(gemm, target_for(name)) is not None


@pytest.mark.parametrize("seed", range(6))
def test_tf32_through_the_copy_engine_is_exact(seed):
    rng, target, rank = np.random.default_rng(seed), target_for("wgmma"), 1 + seed % 3
    options = {"channel_multiple": 4, "channels_last": (True, True, seed % 2 == 0)}
    options |= {"channels": (8, 33, 100)[seed // 2]} | ({"groups": 1} if rank == 3 else {})
    if seed in (1, 4):
        options |= {"phases": 3, "epilogue": True}
    case = random_case(rng, Form.GATHER, rank=rank, most_channels=150, **options)
    assert wgmma.BACKEND.refusal(case.gemm, target) is not None
    case.gemm = replace(case.gemm, tf32=True)
    config = replace(default("wgmma", case, target), splits=3 if seed == 5 else 1)
    assert_exact(wgmma.BACKEND, case, target, config)


@pytest.mark.parametrize("name", ["mma", "wgmma", "wgmma_tf32"])
@pytest.mark.parametrize("operand", ["image", "filter"])
def test_tf32_rounds_either_operand_to_nearest(name, operand):
    case, target = one_axis("portable", Form.GATHER, size=9, taps=1), target_for(name)
    case.gemm = replace(case.gemm, tf32=True)
    for key, array in case.arrays.items():
        array[:] = 1 + 3 * 2**-12 * (key == operand)
    got = computed(BACKENDS[name], case, target, default(name, case, target))
    np.testing.assert_array_equal(got, 8 * (1 + 2**-10))


@pytest.mark.parametrize(("name", "channels"), [("wgmma", 48), ("wgmma", 208), ("mma", 48)])
def test_int8_on_tensor_cores_is_exact_over_its_whole_range(name, channels):
    rng, target = np.random.default_rng(channels), target_for(name)
    counts = {"channels": channels, "features": 72, "epilogue": True}
    case = random_case(rng, Form.GATHER, INT8, **counts)
    for key in ("image", "filter"):
        case.arrays[key] = rng.integers(-128, 128, case.arrays[key].size).astype(INT8)
    assert_exact(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))


def test_wgmma_splits_a_sum_too_long_for_the_tensor_cores():
    case, target = one_axis("wgmma", Form.CORRELATE, size=40_000, taps=1), Target(devices.H100)
    splits = {config.splits for config in wgmma.BACKEND.configs(case.gemm, target)}
    assert min(splits) > 1


@every_backend
def test_a_nan_reaches_only_the_windows_that_hold_it(name):
    case = one_axis(name, Form.GATHER, size=50, taps=33, origin=-16, batch=2)
    case.arrays["image"][0] = np.nan
    target = target_for(name)
    got = computed(BACKENDS[name], case, target, replace(default(name, case, target), splits=1))
    assert np.flatnonzero(np.isnan(got)).tolist() == list(range(17 * 8))


@pytest.mark.parametrize(
    ("device", "usable"),
    [
        (devices.H100, {"portable", "mma", "wgmma"}),
        (replace(devices.H100, driver="NVIDIA CUDA 550.54"), {"portable", "mma"}),
        (devices.A100, {"portable", "mma"}),
        (devices.AMD_GPU, {"portable"}),
    ],
)
def test_tensor_cores_are_used_only_where_they_exist(device, usable):
    gemm = one_axis("mma", Form.GATHER, size=64, taps=3).gemm
    assert {n for n, b in BACKENDS.items() if not b.refusal(gemm, Target(device))} == usable
