"""Pools and resizing against PyTorch's and NumPy's."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.map.resize import emit_resize
from graphconv.kernels.map.sampling import Sampling
from graphconv.kernels.reduce.pool import PoolAxis, emit_pool
from tests.support.markers import long
from tests.support.views import STYLES, Bench, first_by_default, integers, stored, target_of

pytestmark = pytest.mark.parametrize("style", STYLES)
FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def busy_target(style):
    """With one compute unit a small tensor gets a large one's strips and walks, NVIDIA's too."""
    target = target_of(style)
    capability = target.device.compute_capability or (7, 0)
    device = replace(target.device, compute_units=1, compute_capability=capability)
    return replace(target, device=device)


def pool_reference(x, axes, mode, count_padding):
    x, counts = x.astype(float), np.ones(x.shape)
    for axis, window in enumerate(axes):
        if window is not None:
            starts = np.arange(window.outputs)[:, None] * window.stride - window.before
            cells, size = starts + np.arange(window.taps) * window.dilation, x.shape[axis]
            spread = (slice(None), slice(None), *[None] * (x.ndim - axis - 1))
            inside = ((cells >= 0) & (cells < size))[spread]
            counted = (cells < size + window.after)[spread] if count_padding else inside
            taps = np.where(
                inside, x.take(cells, axis, mode="clip"), -np.inf if mode == "max" else 0
            )
            x = taps.max(axis + 1) if mode == "max" else taps.sum(axis + 1)
            counts = (counts.take(cells, axis, mode="clip") * counted).sum(axis + 1)
    return x if mode == "max" else x / counts


def check_pool(target, x, order, axes, mode, count_padding=True, tolerance=0, **options):
    wanted, bench = pool_reference(x, axes, mode, count_padding).astype(x.dtype), Bench()
    views = bench.input(stored(x, order)), bench.output(stored(wanted, order))
    options |= {"mode": mode, "count_padding": count_padding}
    emit_pool(bench.tasks, "pool", x.shape, axes, *views, target, **options)
    np.testing.assert_allclose(bench.run(), wanted, tolerance, 0)


@pytest.mark.parametrize(("order", "mode"), [(FIRST, "max"), (LAST, "average")])
def test_padded_windows_in_ceil_mode(style, order, mode):
    x = integers((2, 8, 8, 39))
    x[0, 0, 3, 3], x[1, 2, 0, 0] = np.nan, -np.inf
    axes = [None, None, PoolAxis(5, 3, 2, 1, 1, 1), PoolAxis(20, 3, 2, 1, 1, 0)]
    check_pool(target_of(style), x, order, axes, mode)


@pytest.mark.parametrize(("mode", "stride"), [("average", 1), pytest.param("max", 2, marks=long)])
def test_rows_of_whole_packets(style, mode, stride):
    axes = [
        None,
        None,
        PoolAxis(5 // stride, 3, stride, 1, 1, 1),
        PoolAxis(24 // stride, 3, stride, 1, 1, 1),
    ]
    check_pool(target_of(style), integers((1, 2, 5, 24), "f2"), FIRST, axes, mode, False)


@pytest.mark.parametrize(
    ("order", "mode", "dtype", "count_padding", "columns"),
    first_by_default(
        1,
        [LAST, "average", "f2", True, 40],
        [FIRST, "average", "f2", True, 40],
        [FIRST, "average", "f4", False, 40],
        [FIRST, "average", "f8", False, 35],
        [LAST, "average", "f4", False, 35],
        [FIRST, "max", "f4", True, 40],
        [LAST, "max", "f2", True, 35],
    ),
)
def test_strips_keep_what_is_not_finite_in_its_windows(
    style, order, mode, dtype, count_padding, columns
):
    x = integers((3, 32, 15, columns), dtype)
    x[0, 0, 4, 8], x[0, 1, 3, -1], x[1, 5, -1, 0], x[2, -1, 0, 7] = np.nan, np.inf, -np.inf, np.inf
    axes = [None, None, PoolAxis(15, 3, 1, 1, 1, 1), PoolAxis(columns, 3, 1, 1, 1, 1)]
    check_pool(busy_target(style), x, order, axes, mode, count_padding)


def test_a_window_far_larger_than_its_image_costs_no_more(style):
    x, bench = integers((37, 7, 7)), Bench()
    views = bench.input(x), bench.output(np.empty((37, 1, 1), "f4"))
    axes = [None, *[PoolAxis(1, 1280, 1280)] * 2]
    emit_pool(bench.tasks, "pool", x.shape, axes, *views, target_of(style), mode="average")
    assert len(bench.tasks.tensors) == 2
    np.testing.assert_array_equal(bench.run().ravel(), x.astype(float).mean((1, 2)).astype("f4"))


def test_the_mean_of_a_huge_window_does_not_drift(style):
    x, bench = np.full(4096, 0.1, "f4"), Bench()
    views = bench.input(x, (4096, 4096)), bench.output(np.empty((1, 1), "f4"))
    axes = [PoolAxis(1, 4096)] * 2
    emit_pool(bench.tasks, "pool", (4096, 4096), axes, *views, target_of(style), mode="average")
    assert bench.run().item() == pytest.approx(0.1, rel=1e-6)


@long
@pytest.mark.parametrize("seed", range(36))
def test_random_pools(style, seed):
    random = np.random.default_rng(seed)
    mode, rank = ("max", "average")[seed % 2], 1 + seed % 3
    dtype = random.choice(["f4", "f2", "i1", "u8"] if mode == "max" else ["f4", "f2", "f8"])
    sizes, axes = [], []
    for _ in range(rank):
        taps = random.choice([1, 2, 3, 7, 35 if rank < 3 else 3])
        stride, dilation = random.integers(1, 4), random.choice([1, 1, 2])
        before, after = random.integers(0, taps // 2 + 1, 2) * (seed % 5 > 0)
        outputs = random.choice([1, 4, 9, 20 if rank < 3 else 2])
        axes.append(PoolAxis(*map(int, (outputs, taps, stride, dilation, before, after))))
        sizes.append(max(axes[-1].reach - after, dilation * 2))
    x = np.abs(integers((2, random.choice([1, 3, 16]), *sizes))).astype(dtype)
    order = (0, *range(2, rank + 2), 1) if random.random() < 0.5 else range(rank + 2)
    options = {"count_padding": seed % 4 == 1, "split": seed % 7 > 0}
    check_pool(target_of(style), x, tuple(order), [None, None, *axes], mode, **options)


def check_resize(target, x, order, mode, size, corners=None):
    torch = pytest.importorskip("torch")
    dtype, bench = x.dtype, Bench()
    name = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[mode]
    wanted = torch.nn.functional.interpolate(
        torch.tensor(x.astype(float)), size, mode=name, align_corners=corners
    ).numpy()
    coordinates = (
        "asymmetric" if mode == "nearest" else "align_corners" if corners else "half_pixel"
    )
    pairs = zip(x.shape[2:], size, strict=True)
    axes = [None, None, *(Sampling(*pair, coordinates) for pair in pairs)]
    views = bench.input(stored(x, order)), bench.output(stored(wanted.astype(dtype), order))
    emit_resize(bench.tasks, "resize", x.shape, axes, *views, target, mode=mode)
    tolerance = 0 if mode == "nearest" else 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(bench.run(), wanted, 0, tolerance)


@pytest.mark.parametrize(
    ("order", "mode"), first_by_default(1, [FIRST, "linear"], [LAST, "nearest"])
)
def test_enlarging(style, order, mode):
    check_resize(target_of(style), integers((2, 8, 5, 13)), order, mode, (11, 28))


@pytest.mark.parametrize(
    ("order", "mode", "dtype", "shape", "size"),
    first_by_default(
        1,
        [FIRST, "linear", "f2", (1, 12, 9, 134), (22, 272)],
        [LAST, "linear", "f2", (1, 24, 21, 20), (46, 62)],
        [FIRST, "linear", "f2", (8, 32, 9, 8), (22, 16)],
        [FIRST, "cubic", "f2", (1, 48, 19, 20), (38, 40)],
        [FIRST, "nearest", "f2", (1, 4, 9, 22), (22, 40)],
        [FIRST, "linear", "f4", (1, 3, 9, 301), (22, 615)],
        [LAST, "cubic", "f4", (1, 531, 5, 6), (12, 8)],
        [LAST, "linear", "f8", (1, 3, 21, 20), (42, 80)],
        [LAST, "linear", "f4", (2, 20, 21, 40), (46, 14)],
    ),
)
def test_long_walks_keep_a_nan_among_its_neighbours(style, order, mode, dtype, shape, size):
    x = integers(shape, dtype)
    x[0, 0, 2, 3] = x[0, -1, 3, -3] = np.nan
    check_resize(busy_target(style), x, order, mode, size)


@long
def test_long_rows_past_the_caches(style):
    x = integers((1, 26, 128, 330))
    x[0, 0, 2, 3] = np.nan
    check_resize(target_of(style), x, FIRST, "linear", (256, 660))


@long
@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize(
    ("mode", "size", "corners", "dtype"),
    [
        ("nearest", (3, 9), None, "f4"),
        ("nearest", (10, 26), None, "f2"),
        ("linear", (1, 8), True, "f4"),
        ("linear", (9, 13), False, "f2"),
        ("linear", (9, 49), True, "f8"),
        ("linear", (45, 32), False, "f2"),
        ("cubic", (7, 36), False, "f4"),
        ("cubic", (2, 1), True, "f4"),
    ],
)
def test_other_sizes_and_modes(style, order, mode, size, corners, dtype):
    check_resize(target_of(style), integers((2, 8, 5, 13), dtype), order, mode, size, corners)
