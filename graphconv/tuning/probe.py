"""Operands for which every cell of the result is known without doing the convolution.

Each operand is a sum of two outer products, of one vector of random signs per axis. Convolution is
bilinear and treats the axes apart, so the result is a sum of four outer products, whose vectors
are one-dimensional convolutions. The device writes and compares such tensors at memory speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.check.low_rank import LowRank
from graphconv.kernels.common.dtypes import FLOAT16, FLOAT32
from graphconv.problem.accuracy import WORST_CELL_FACTOR, error_limit
from graphconv.problem.options import channels_first
from graphconv.problem.problem import Problem
from graphconv.problem.reference import reference

Axis: TypeAlias = str | int
"""A letter for the batch, the groups and the channels within one, or a spatial axis's number."""
Term: TypeAlias = dict[Axis, NDArray[np.float64]]
"""The outer product of these vectors."""

_WEIGHTS = (1, 2)
"""Of an operand's two terms. Its cells are 1 or 3 in size, so no product can be missed unseen."""
_PEAK_OVER_ROOT = 20
"""A sum of n random products of such cells seldom passes this times the root of n."""
_FLOAT16_ROOM = 2**15


@dataclass(frozen=True)
class Probe:
    problem: Problem
    operands: dict[str, LowRank]
    result: LowRank
    """Before the activation."""
    magnitude: float
    """Of the largest cell, or of the sums on the way if they are larger."""

    def slack(self, error_bound: float, tf32: bool) -> float:
        """How far a cell may be off, beyond its last rounding, for a solver with this bound."""
        if not error_bound:
            return error_limit(FLOAT32) * self.magnitude
        limit = error_limit(self.problem.dtype, tf32=tf32, solver_bound=error_bound)
        return WORST_CELL_FACTOR * limit * self.magnitude


def make_probe(problem: Problem) -> Probe:
    """`problem` must have at least one image."""
    rng = np.random.default_rng(0)
    axes = {name: _axes(problem, name) for name in (*problem.operands, problem.result[0])}
    (first, second, *bias), result = problem.operands, problem.result[0]

    def signs(name: str) -> Term:
        return {axis: rng.choice([-1.0, 1.0], size) for axis, size in axes[name].items()}

    terms = {name: [signs(name) for _ in _WEIGHTS] for name in (first, second)}
    (summed,) = axes[first].keys() & axes[second].keys() - axes[result].keys()
    for weight, a, b in zip(_WEIGHTS, terms[first], terms[second], strict=True):
        if not a[summed] @ b[summed]:  # or the whole result might be zero
            a[summed][0] *= -1
        a["g"] *= weight
        b["g"] *= weight
    terms[result] = [_convolved(problem, a, b, summed) for a in terms[first] for b in terms[second]]

    peak = sum(math.prod(np.abs(vector).max() for vector in t.values()) for t in terms[result])
    products = problem.flops / 2 / math.prod(problem.result[1])
    magnitude = max(float(peak), _PEAK_OVER_ROOT * math.sqrt(products))
    if problem.dtype == FLOAT16 and magnitude > _FLOAT16_ROOM:
        scale = 2.0 ** math.floor(math.log2(_FLOAT16_ROOM / magnitude))
        magnitude *= scale
        for term in (*terms[first], *terms[result]):
            term["g"] *= scale
    for name in bias:
        terms[name] = [signs(name)]
        terms[result].append({a: np.ones(n) for a, n in axes[result].items()} | terms[name][0])
    patterns = {name: _pattern(terms[name], axes[name]) for name in axes}
    expected = patterns.pop(result)
    return Probe(problem, patterns, expected, magnitude)


def _shapes(problem: Problem) -> list[tuple[int, ...]]:
    """Of x, w and y, channels first."""
    shapes = (problem.input_shape, problem.weight_shape, problem.output_shape)
    return list(map(channels_first, shapes, problem.layout))


def _axes(problem: Problem, name: str) -> dict[Axis, int]:
    """The tensor's axes with their sizes, in memory order."""
    shapes, groups = _shapes(problem), problem.groups
    x, _, y = shapes
    sizes = {"n": x[0], "g": groups, "c": x[1] // groups, "k": y[1] // groups}
    if name == "bias":
        return {letter: sizes[letter] for letter in "gk"}
    index = "xwy".index(name[-1])
    filters = ("gc", "k") if problem.transposed else ("gk", "c")
    outer, channel = (
        [(letter, sizes[letter]) for letter in letters]
        for letters in (("n", "gc"), filters, ("n", "gk"))[index]
    )
    spatial: list[tuple[Axis, int]] = list(enumerate(shapes[index][2:]))
    if problem.layout[index] == "NHWC":
        return dict([*outer, *spatial, *channel])
    return dict([*outer, *channel, *spatial])


def _convolved(problem: Problem, a: Term, b: Term, summed: Axis) -> Term:
    term = a | b | {"g": a["g"] * b["g"] * (a[summed] @ b[summed])}
    del term[summed]
    x, w, _ = _shapes(problem)
    for axis in range(problem.rank):
        line = Problem(
            problem.direction,
            (1, 1, x[2 + axis]),
            (1, 1, w[2 + axis]),
            stride=problem.stride[axis],
            padding=(problem.padding[axis],),
            dilation=problem.dilation[axis],
            transposed=problem.transposed,
            output_padding=problem.output_padding[axis],
        )
        term[axis] = reference(line, a[axis][None, None], b[axis][None, None])[0, 0]
    return term


def _pattern(terms: Sequence[Term], axes: dict[Axis, int]) -> LowRank:
    """Cuts the axes into rows and columns where that makes the tables smallest."""
    order, sizes = list(axes), list(axes.values())
    cut = min(range(len(order)), key=lambda at: math.prod(sizes[:at]) + math.prod(sizes[at:]))

    def table(part: Sequence[Axis]) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = np.ones((len(terms), 1), np.float32)
        for axis in part:
            vectors = np.array([term[axis] for term in terms], np.float32)
            rows = (rows[:, :, None] * vectors[:, None, :]).reshape(len(terms), -1)
        return rows

    return LowRank(table(order[:cut]), table(order[cut:]))
