"""The reduction kernel against NumPy."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.traversal import MAX_AXES, MAX_NUMBERS, MAX_OPERANDS
from graphconv.kernels.reduce.reductions import REDUCTIONS, emit_reduction
from graphconv.kernels.reduce.rows import emit_rows
from graphconv.scheduler.plan.tasks import Role
from tests.support.devices import AVX512_CPU, H100
from tests.support.markers import long
from tests.support.views import STYLES, Bench, first_by_default, integers, stored, target_of

pytestmark = pytest.mark.parametrize("style", STYLES)


def reference(x, axes, reduction):
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1)
    rows = rows if x.dtype.kind in "iub" else rows.astype(float)
    with np.errstate(all="ignore"):
        result = getattr(np, reduction)(rows, -1)
        return result if reduction.startswith("arg") else result.astype(x.dtype)


def reduced(target, x, axes, reduction, dtype, **options):
    bench = Bench()
    like = np.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], dtype)
    views = [bench.input(x)], bench.output(like)
    body = Operand(0, x.dtype)
    emit_reduction(bench.tasks, "r", x.shape, axes, reduction, body, *views, target, **options)
    return bench.run(), bench.tasks


def check(target, x, axes, reduction, **options):
    wanted = reference(x, axes, reduction)
    found, tasks = reduced(target, x, axes, reduction, wanted.dtype, **options)
    np.testing.assert_array_equal(found.astype(float), wanted.astype(float))
    return tasks


@pytest.mark.parametrize("reduction", ["sum", "argmax"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    first_by_default(1, [(37, 49), [1]], [(130, 24), [0]], [(5, 6, 136), [0, 2]], [(3, 1), [1]]),
)
def test_axes(style, reduction, shape, axes):
    check(target_of(style), integers(shape), axes, reduction)


@pytest.mark.parametrize("reduction", first_by_default(1, "mean", "argmin"))
@pytest.mark.parametrize(
    ("shape", "axes"), first_by_default(1, [(2**14, 32), [0]], [(2, 2**17), [1]])
)
def test_few_long_folds_are_split_within_the_limit(style, reduction, shape, axes):
    x = integers(shape, limit=9999 if reduction == "argmin" else 9)
    assert len(check(target_of(style), x, axes, reduction).nodes) > 1
    assert len(check(target_of(style), x, axes, reduction, split=False).nodes) == 1
    tensors = check(target_of(style), x, axes, reduction, workspace_limit=600).tensors.values()
    assert sum(tensor.nbytes for tensor in tensors if tensor.role is Role.TEMPORARY) <= 600


@pytest.mark.parametrize(
    ("reduction", "axes", "dtype"),
    first_by_default(1, ["sum", [2], "f2"], ["max", [0, 2], "f4"], ["prod", [2], "i1"]),
)
def test_unaligned_rows_do_not_see_their_neighbours(style, reduction, axes, dtype):
    x = integers((3, 8, 53), dtype)
    x[..., :2] = x[..., -2:] = 99 if dtype == "i1" else np.nan
    check(target_of(style), x[..., 2:-2], axes, reduction)


@pytest.mark.parametrize(
    ("reduction", "shape", "dtype"),
    first_by_default(
        1, ["sum", (3, 49), "f2"], ["max", (5, 2, 1001), "i1"], ["sum", (1, 300_001), "f4"]
    ),
)
def test_a_tensor_that_ends_within_a_packet(style, reduction, shape, dtype):
    x = integers(shape, dtype)
    x.reshape(-1)[-1] = 99
    check(target_of(style), x, [len(shape) - 1], reduction)


@pytest.mark.parametrize(
    ("reduction", "shape", "axes", "dtype"),
    first_by_default(
        1,
        ["sum", (3, 49, 200), [1], "f4"],
        ["sum", (1001, 2507), [0], "f4"],
        ["max", (5, 3, 7, 131), [0, 2], "f2"],
        ["prod", (9, 130), [0], "i8"],
    ),
)
def test_long_rows_of_results(style, reduction, shape, axes, dtype):
    check(target_of(style), integers(shape, dtype), axes, reduction)


@long
@pytest.mark.parametrize("reduction", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_extreme_or_nan_wins(style, reduction, dtype, axis):
    x = integers((16, 776), dtype, limit=99)
    x[0], x[1, 700:] = 0, 100
    if dtype != "i1":
        x[2], x[3], x[4, [775, 301, 300]], x[5, 9], x[5, 600] = (
            -np.inf,
            np.inf,
            np.nan,
            np.inf,
            np.nan,
        )
        x[0, 0], x[6], x[7, :768] = -0.0, np.nan, -np.inf
    check(target_of(style), x if axis else x.T.copy(), [axis], reduction)


@long
def test_short_runs_of_a_large_tensor_are_folded_last(style):
    assert len(check(target_of(style), integers((128, 48, 49)), [0, 2], "mean").nodes) == 2


@pytest.mark.parametrize("reduction", first_by_default(2, "sum", "argmax", "max"))
def test_values_that_are_not_finite(style, reduction):
    x = integers((6, 49))
    x[0], x[1, 20], x[2, [30, 7]], x[3, [3, 48]] = -np.inf, np.inf, np.nan, [np.inf, -np.inf]
    check(target_of(style), x, [1], reduction)


@long
def test_a_long_sum_of_equal_cells_does_not_drift(style):
    x = np.broadcast_to(np.full(4096, 0.1, "f4"), (1024, 4096))
    found, _ = reduced(target_of(style), x, [0, 1], "mean", "f4", split=False)
    assert found.item() == pytest.approx(0.1, rel=3e-7)


@long
def test_expressions_before_and_after(style):
    x, y, bias, bench = integers((9, 40)), integers((40,), seed=1), integers((9, 1)), Bench()
    operands = [bench.input(array, x.shape) for array in (bias, y, x)]
    offset, b, a, total = (Operand(i, x.dtype) for i in range(4))
    emit_reduction(
        *(bench.tasks, "r", x.shape, [1], "sum", apply("multiply", a, b), operands),
        *(bench.output(np.empty((9, 1), "f2")), target_of(style)),
        after=apply("relu", apply("add", total, offset)),
    )
    np.testing.assert_array_equal(bench.run(), np.maximum(x @ y[:, None] + bias, 0))


@pytest.mark.parametrize("axes", [range(6), [0, 2, 4], [5]])
def test_the_largest_expressions_fit_any_device_s_arguments(style, axes):
    target = Target(AVX512_CPU if style == "cpu" else H100)
    bench, shape = Bench(), (16,) * MAX_AXES
    view = bench.input(np.zeros(1, "f4"), shape)
    orders = np.random.default_rng(0).permuted(np.tile(range(6), (MAX_OPERANDS, 1)), axis=1)
    operands = [replace(view, strides=tuple((17**order).tolist())) for order in orders]
    body = reduce(partial(apply, "add"), (Operand(i, np.dtype("f4")) for i in range(MAX_OPERANDS)))
    body = reduce(partial(apply, "add"), range(MAX_NUMBERS), body)
    result = replace(operands[0], tensor=bench.output(np.empty(1, "f4")).tensor)
    emit_map(bench.tasks, "map", shape, body, operands, result, target)
    emit_rows(bench.tasks, "rows", shape, axes, "softmax", body, operands, result, target)
    emit_reduction(bench.tasks, "r", shape, axes, "argmax", body, operands, result, target)
    for node in bench.tasks.nodes.values():
        assert sum(getattr(argument, "nbytes", 8) for argument in node.arguments) <= 1024


def test_integers_wrap_and_nothing_sums_to_zero(style):
    check(target_of(style), integers((3, 40), "i1", limit=100), [1], "sum")
    assert not reduced(target_of(style), np.ones((3, 0), "f4"), [1], "sum", "f4")[0].any()


@long
@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_types(style, seed):
    random = np.random.default_rng(seed)
    dtype, reduction = list(KERNEL_NAMES)[seed % 13], REDUCTIONS[seed % 7]
    shape = random.choice([1, 2, 3, 8, 20, 33], 4)
    axes = sorted(random.choice(4, random.integers(1, 5), replace=False).tolist())
    x = stored(integers(shape, dtype, seed, 1 if reduction == "prod" else 3), random.permutation(4))
    x = x[:, ::-1] if seed % 3 == 0 else x
    target = target_of(style, **({"offset_limit": 0} if seed % 5 == 0 else {}))
    if (dtype == "f8" and not target.device.has_float64) or (
        reduction == "mean" and dtype.kind in "ub"
    ):
        reduction, x = "sum", x.astype("i4")
    check(target, x, axes, reduction)
