"""Convolutions and matrix products."""

import math
from collections import Counter
from typing import Any

from graphconv.kernels.common.dtypes import FLOAT64, is_float
from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.operators.table import operator
from graphconv.onnx.operators.windows import AUTO_PADS, Windows, halves


@operator("Conv", auto_pad=AUTO_PADS, attributes=Windows.ATTRIBUTES)
def convolution(
    b: Builder, x: Value, w: Value, bias: Value | None = None, *, group: int, **geometry: Any
) -> Value:
    windows = Windows.of(x.shape, w.shape[2:], **geometry)
    return b.forward(x, w, bias, groups=group, **windows.options(windows.padding()))


@operator("ConvTranspose", auto_pad=AUTO_PADS, attributes=Windows.ATTRIBUTES)
def transposed_convolution(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **geometry: Any,
) -> Value:
    windows = Windows.of(x.shape, w.shape[2:], **geometry)
    rank, pairs = len(windows.cells), windows.explicit
    if not output_shape and windows.auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(windows.cells, windows.strides, strict=True)]
    padding, extra = [], []
    for axis, added in zip(range(rank), output_padding or [0] * rank, strict=True):
        before, after = pairs[axis]
        if output_shape:
            whole = (windows.cells[axis] - 1) * windows.strides[axis] + windows.spans[axis] + added
            total = whole - output_shape[axis - rank]
            before, after = halves(total, windows.auto_pad) if total > 0 else (0, total)
        padding.append((before, max(after - added, 0)))
        extra.append(max(added - after, 0))
    options = {"transposed": True, "groups": group, **windows.options(padding)}
    if all(n < step for n, step in zip(extra, windows.strides, strict=True)):
        return b.forward(x, w, bias, output_padding=extra, **options)
    y = b.pad(b.forward(x, w, **options), [(0, 0), (0, 0), *((0, n) for n in extra)])
    return y if bias is None else b.add(y, b.reshape(bias, (bias.size, *[1] * rank)))


@operator("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@operator("Gemm")
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    def scaled(value: Value, factor: float) -> Value:
        if factor == 1 or is_float(value.dtype):
            return value if factor == 1 else b.multiply(value, factor)
        return b.cast(b.multiply(b.cast(value, FLOAT64), factor), value.dtype)

    if y.ndim != 2:
        raise ValueError("B must be a matrix")
    if transA and x.ndim > 1:
        x = b.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    product = b.matmul(x, b.transpose(y) if transB else y)
    product = scaled(product, alpha)
    if c is None or beta == 0:
        return product
    result = b.add(product, scaled(c, beta))
    if result.shape != product.shape:
        raise ValueError(f"C does not broadcast to the product's {product.shape}")
    return result


Term = tuple[Value, str]
"""A tensor, and a letter for each of its axes."""


@operator("Einsum")
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    pairs = [*zip(operands, given.split(","), strict=True)]
    dots = "012345"[: max(x.ndim - len(letters) + 3 * ("..." in letters) for x, letters in pairs)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = result.replace("...", dots)
    terms = [
        _diagonal(b, x, letters.replace("...", dots[len(dots) - x.ndim + len(letters) - 3 :]))
        for x, letters in pairs
    ]
    term = terms.pop(0)
    while terms:
        other = terms.pop(0)
        term = _contracted(b, term, other, result + "".join(letters for _, letters in terms))
    return _arranged(b, term, result)


def _diagonal(b: Builder, x: Value, letters: str) -> Term:
    """With no letter twice."""
    if len(letters) != x.ndim:
        raise ValueError(f"the term {letters!r} does not name the axes of {x.shape}")
    for letter in (letter for letter, count in Counter(letters).items() for _ in range(count - 1)):
        pair = [letters.index(letter), letters.rindex(letter)]
        rest = [axis for axis in range(x.ndim) if axis not in pair]
        side = x.shape[pair[0]]
        squares = b.reshape(b.transpose(x, rest + pair), [*(x.shape[i] for i in rest), side**2])
        x = b.slice(squares, (..., slice(None, None, side + 1)))
        letters = "".join(letters[axis] for axis in rest) + letter
    return x, letters


def _arranged(b: Builder, term: Term, wanted: str) -> Value:
    """Summed over the letters that are not wanted."""
    x, letters = term
    if summed := tuple(axis for axis, letter in enumerate(letters) if letter not in wanted):
        x = b.cast(b.sum(x, summed), x.dtype)
    return b.transpose(x, [[c for c in letters if c in wanted].index(c) for c in wanted])


def _contracted(b: Builder, left: Term, right: Term, needed: str) -> Term:
    lengths = [dict(zip(letters, x.shape, strict=True)) for x, letters in (left, right)]
    sizes = lengths[0] | {c: n for c, n in lengths[1].items() if lengths[0].get(c, 1) == 1}
    batch, inner = (
        "".join(c for c in left[1] if c in right[1] and (c in needed) == is_kept)
        for is_kept in (True, False)
    )
    rows = "".join(c for c in left[1] if c not in right[1] and c in needed)
    columns = "".join(c for c in right[1] if c not in left[1] and c in needed)

    def matrices(term: Term, *groups: str) -> Value:
        letters = "".join(groups)
        x = b.broadcast_to(_arranged(b, term, letters), [sizes[c] for c in letters])
        return b.reshape(x, [math.prod(sizes[c] for c in group) for group in groups])

    product = b.matmul(matrices(left, batch, rows, inner), matrices(right, batch, inner, columns))
    return b.reshape(product, [sizes[c] for c in batch + rows + columns]), batch + rows + columns
