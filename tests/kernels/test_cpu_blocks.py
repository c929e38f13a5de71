"""The CPU back end's choice of blocks, on devices that are only described."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64, INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.backend import BACKEND
from graphconv.kernels.gemm.cpu.blocks import CpuConfig
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.scheduler.plan.tasks import Role
from tests.support.devices import AVX2_CPU, AVX512_CPU, H100
from tests.support.gemm_cases import dense_view, graph_of

NEON_CPU = replace(AVX2_CPU, vector_width=4, compute_units=64)
SMALL_LOCAL_CPU = replace(AVX512_CPU, local_bytes=32 * 1024)
DEVICES = [AVX2_CPU, AVX512_CPU, NEON_CPU, SMALL_LOCAL_CPU, H100]


def same_size_layer(
    form, last, batch=16, size=28, channels=128, features=128, taps=3, dtype=FLOAT32
):
    shapes = {
        "image": (batch, 1, channels, size, size),
        "filter": (features, 1, channels, taps, taps),
        "grid": (batch, 1, features, size, size),
    }
    views = [dense_view(name, Role.INPUT, dtype, shape, last) for name, shape in shapes.items()]
    phase = Phase((size,) * 2, (taps,) * 2, (-(taps // 2),) * 2)
    return Gemm(form, batch, 1, channels, features, (Axis(size),) * 2, (phase,), *views)


def default_node(gemm, target):
    config = BACKEND.default_config(gemm, target, workspace=True)
    *_, node = graph_of(BACKEND, gemm, target, config).nodes.values()
    return node


@pytest.mark.parametrize("device", DEVICES, ids=["avx2", "avx512", "neon", "small", "gpu"])
def test_every_proposed_configuration_is_accepted(device):
    rng, target = np.random.default_rng(0), Target(device)
    for _ in range(60):
        gemm = same_size_layer(
            list(Form)[rng.integers(2)],
            bool(rng.integers(2)),
            *(int(2 ** rng.uniform(0, most)) for most in (8, 8, 12, 12)),
            taps=int(rng.choice([1, 3, 7])),
            dtype=[FLOAT32, FLOAT64, INT8][rng.integers(3)],
        )
        unsplit = BACKEND.default_config(gemm, target, workspace=False)
        assert unsplit.splits == 1
        for config in (unsplit, *BACKEND.configs(gemm, target)):
            assert BACKEND.accepts(gemm, target, config), (config, gemm)


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 0},
        {"columns": -8},
        {"depth": 0},
        {"splits": 0},
        {"depth": 513},
        {"rows": 10**6},
        {"columns": 512, "depth": 512},
    ],
    ids=str,
)
def test_blocks_that_are_empty_or_too_large_are_refused(change):
    gemm, target = same_size_layer(Form.GATHER, True), Target(AVX2_CPU)
    config = CpuConfig(rows=96, columns=128, depth=256)
    assert BACKEND.accepts(gemm, target, config)
    assert not BACKEND.accepts(gemm, target, replace(config, **change))


@pytest.mark.parametrize("form", Form)
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("cores", [2, 6, 16, 64])
@pytest.mark.parametrize("shape", [(16, 56, 64, 64), (16, 7, 512, 512), (1, 14, 256, 256)], ids=str)
def test_the_default_keeps_the_cores_busy(form, last, cores, shape):
    target = Target(replace(AVX2_CPU, compute_units=cores))
    (items,) = default_node(same_size_layer(form, last, *shape), target).global_size
    assert items / (-(-items // cores) * cores) >= 0.75


def test_three_programs_serve_every_size_layout_and_form():
    programs = {
        default_node(same_size_layer(form, last, batch, size), Target(AVX2_CPU)).program
        for form in Form
        for last in (True, False)
        for batch in (1, 7, 64)
        for size in (1, 13, 224)
    }
    assert len(programs) == 3
