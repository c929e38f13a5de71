"""The paired sums and the tables of taps, against NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from graphconv.kernels.common.expression import Operand, apply, cast
from graphconv.kernels.training.paired_sums import CENTRE, emit_paired_sums, rows_of, sums_of
from graphconv.kernels.training.taps import Taps, emit_taps
from tests.support.markers import long
from tests.support.views import STYLES, Bench, integers, stored, target_of

pytestmark = pytest.mark.parametrize("style", STYLES)
FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)
FORMS = [(LAST, "float16"), pytest.param(FIRST, "float64", marks=long)]
LAYOUTS = pytest.mark.parametrize(
    ("shape", "order", "nodes"),
    [
        ((20, 24, 33, 35), LAST, 2),
        ((3, 5, 7, 9), FIRST, 1),
        pytest.param((9, 2, 161, 161), FIRST, 2, marks=long),
    ],
)


@LAYOUTS
def test_two_sums_of_one_pass(style, shape, order, nodes):
    x, centre = integers(shape, "float16"), integers((1, shape[1], 1, 1), seed=1)
    bench, axes = Bench(), (0, 2, 3)
    apart = apply("subtract", cast(Operand(0, x.dtype), "float32"), Operand(1, centre.dtype))
    wanted = np.stack([((x - centre) ** n).sum(axes, float, keepdims=True) for n in (1, 2)])
    operands = [bench.input(stored(x, order)), bench.input(centre, shape)]
    expressions, results = (apart, apply("square", apart)), bench.output(wanted.astype("f"))
    results = rows_of(results, sums_of(np.dtype("f")))
    emit_paired_sums(
        bench.tasks, "sums", shape, axes, expressions, operands, results, target_of(style)
    )
    assert len(bench.tasks.nodes) == nodes
    np.testing.assert_array_equal(bench.run(), wanted)


@LAYOUTS
def test_moments_lose_nothing_to_a_large_mean_or_to_a_first_cell_far_from_it(
    style, shape, order, nodes
):
    x = np.random.default_rng(0).normal(1000, 0.1, shape).astype("f")
    x[0, :, 0, 0], x[-1] = 900, x[-1] + 1
    bench, axes, cells = Bench(), (0, 2, 3), x.size // shape[1]
    wanted = np.stack([f(x, axes, float, keepdims=True) for f in (np.mean, np.var)])
    offset, squares = (apply("divide", total, cells) for total in sums_of(x.dtype))
    mean = apply("add", offset, Operand(CENTRE, x.dtype))
    variance = apply("subtract", squares, apply("square", offset))
    results = rows_of(bench.output(wanted.astype("f")), [mean, variance])
    terms, operands = [Operand(0, x.dtype)], [bench.input(stored(x, order))]
    emit_paired_sums(bench.tasks, "sums", shape, axes, terms, operands, results, target_of(style))
    assert len(bench.tasks.nodes) == nodes
    np.testing.assert_allclose(bench.run(), wanted, rtol=1e-6)


def resampled(style, order, mode, tables, sources, like):
    bench = Bench()
    views = [bench.input(stored(x, order)) for x in sources], bench.output(stored(like, order))
    emit_taps(bench.tasks, mode, like.shape, tables, *views, target_of(style), mode=mode)
    return bench.run()


@pytest.mark.parametrize(("order", "dtype"), FORMS)
def test_ties_and_nans_go_where_pytorchs_max_pool_sends_them(style, order, dtype):
    x = integers((2, 24, 7, 9), dtype, limit=2)
    x[0, 0, 1, 1] = x[0, 0, 1, 2] = np.nan
    x[1, 1] = -np.inf
    theirs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y, indices = functional.max_pool2d(theirs, 3, 2, 1, return_indices=True)
    dy, wanted = integers(y.shape, dtype), indices.numpy().astype(np.int32)
    y.backward(torch.tensor(dy).double())
    tables = {
        axis: Taps.of(x.shape[axis], 2 * np.arange(y.shape[axis])[:, None] + np.arange(-1, 2))
        for axis in (2, 3)
    }
    np.testing.assert_array_equal(resampled(style, order, "choose", tables, [x], wanted), wanted)
    back = {axis: table.transposed for axis, table in tables.items()}
    dx = resampled(style, order, "route", back, [dy, wanted], x)
    np.testing.assert_array_equal(dx, theirs.grad)


@pytest.mark.parametrize(("order", "dtype"), FORMS)
def test_a_blend_is_a_matrix_on_each_axis(style, order, dtype):
    x, tables = integers((3, 8, 5, 6), dtype, limit=2), {}
    wanted = x.astype(float)
    for axis in (0, 2, 3):
        matrix = integers((4, x.shape[axis]), seed=axis, limit=1)
        matrix[1] = 0
        cells = np.where(matrix, np.arange(x.shape[axis]), -1)
        tables[axis] = Taps.of(x.shape[axis], cells, matrix)
        wanted = np.moveaxis(np.tensordot(matrix, wanted, (1, axis)), 0, axis)
    got = resampled(style, order, "blend", tables, [x], wanted.astype(dtype))
    np.testing.assert_array_equal(got, wanted)
