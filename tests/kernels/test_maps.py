"""The map, gather and pad kernels against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.expression import Number, Operand, apply, cast, evaluate
from graphconv.kernels.map.gather import emit_gather
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.pad import MODES, emit_pad
from graphconv.kernels.map.traversal import without_axes
from tests.support.markers import long
from tests.support.views import LONG, STYLES, Bench, first_by_default, integers, stored, target_of

pytestmark = pytest.mark.parametrize("style", STYLES)
F32 = np.dtype("f4")
LAST = (0, 2, 3, 1)


def check_map(target, expression, arrays, like):
    bench = Bench()
    operands = [bench.input(array, like.shape) for array in arrays]
    emit_map(bench.tasks, "map", like.shape, expression, operands, bench.output(like), target)
    wanted = np.broadcast_to(evaluate(cast(expression, like.dtype), arrays), like.shape)
    np.testing.assert_array_equal(bench.run().astype(float), wanted.astype(float))


def scaled(arrays):
    a, b = (Operand(i, array.dtype) for i, array in enumerate(arrays))
    return apply("clip", apply("multiply", a, cast(b, a.dtype)), -20, 30)


@pytest.mark.parametrize(
    "shape", first_by_default(1, (2, 24, 7, 19), (2, 16, 5, 8), (3, 3, 40, 130))
)
def test_a_scale_for_each_channel(style, shape):
    arrays = [integers(shape, "f2"), integers((shape[1], 1, 1), "f4", 1)]
    check_map(target_of(style), scaled(arrays), arrays, np.empty(shape, "f2"))
    arrays[0] = stored(arrays[0], LAST)
    check_map(target_of(style), scaled(arrays), arrays, stored(np.empty(shape, "f2"), LAST))


def test_a_work_item_of_a_large_map_shares_its_scales(style):
    target = target_of(style)
    target = replace(target, device=replace(target.device, compute_units=1))
    arrays = [integers((3, 500, 24), "f2"), integers((3, 1, 24), "f4", 1)]
    check_map(target, scaled(arrays), arrays, np.empty((3, 500, 24), "f2"))


def test_transposed_reversed_and_sliced_views(style):
    arrays = [
        stored(integers((2, 32, 3, 8)), LAST),
        integers((2, 32, 7, 9), seed=1)[:, ::-1, 1::2, 1:],
    ]
    check_map(target_of(style), scaled(arrays), arrays, np.empty((2, 32, 3, 8), "f4"))
    like = np.empty((2, 40, 3, 17), "i8")[:, 4:36, :, 1::2]
    check_map(target_of(style, offset_limit=0), scaled(arrays), arrays, like)


@long
def test_fills_copies_and_tests(style):
    target, x = target_of(style), integers((37, 20))
    check_map(target, Number(2.5, F32), [], np.empty((), "f4"))
    check_map(target, Operand(0, F32), [x.T], np.empty((20, 37), "f4"))
    check_map(target, Operand(0, F32), [x[:, 3:19]], np.empty((37, 16), "f4"))
    check_map(target, apply("less", Operand(1, F32), 0), [x, x[0]], np.empty((37, 20), bool))


def test_in_place_each_cell_changes_once(style):
    bench, x = Bench(), integers((5, 21))
    view = bench.output(np.empty_like(x))
    bench.arrays[view.tensor.name] = x
    body = apply("add", Operand(0, F32), 1)
    emit_map(bench.tasks, "map", x.shape, body, [view], view, target_of(style))
    np.testing.assert_array_equal(bench.run(), x + 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_take_gives_zero_out_of_range(style, axis):
    x = integers((24, 24), "f2") + 10
    indices = np.array([0, 23, -1, -24, 24, -25, 2**40, -(2**63), 2**32 + 1, 5, 5, 7] * 2)
    inside = (indices >= -24) & (indices < 24)
    wanted = np.take(x, np.where(inside, indices, 0), axis) * np.expand_dims(inside, 1 - axis)
    bench = Bench()
    source = bench.input(x)
    emit_gather(
        *(bench.tasks, "take", x.shape, without_axes(source, [axis])),
        *(bench.input(np.expand_dims(indices, 1 - axis), x.shape), bench.output(np.empty_like(x))),
        target_of(style),
        length=24,
        stride=source.strides[axis],
    )
    np.testing.assert_array_equal(bench.run(), wanted)


@pytest.mark.parametrize("mode", first_by_default(1, *MODES[::-1]))
@pytest.mark.parametrize("order", first_by_default(1, (0, 1, 2, 3), LAST))
def test_pad(style, mode, order):
    cases = [((2, 8, 3, 37), [(0, 0), (0, 0), (8, 1), (2, 1)])]
    if LONG:
        cases += [((1, 3, 1, 2), [(1, 0), (0, 2), (3, 3), (9, 5)]), ((1, 3, 2, 2), [(0, 0)] * 4)]
    for shape, widths in cases:
        x, bench = stored(integers(shape, "f2"), order), Bench()
        wanted = np.pad(x, widths, mode, **({"constant_values": 1.5} if mode == "constant" else {}))
        views = bench.input(x), bench.output(stored(wanted, order))
        emit_pad(bench.tasks, "pad", shape, widths, *views, target_of(style), mode=mode, value=1.5)
        np.testing.assert_array_equal(bench.run(), wanted)
