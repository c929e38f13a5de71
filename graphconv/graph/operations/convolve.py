"""A convolution in any direction, and the choice of the layouts that it runs in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from graphconv.graph.operations.operation import Arrangement
from graphconv.graph.operations.product import PLACES, Product, varied
from graphconv.graph.operations.resampling import Pad
from graphconv.graph.operations.views import broadcast, reshape
from graphconv.graph.strides import Order, follows, natural, permuted, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.problem.options import Shape, channels_first, in_layout
from graphconv.problem.problem import Problem
from graphconv.selection.solution import Solution

if TYPE_CHECKING:
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter

Triple: TypeAlias = tuple[str, ...]
"""The layouts of x, w and y."""

_FIRST, _LAST = "NCHW", "NHWC"
_GRADIENTS = {"backward_data": " dx", "backward_weights": " dw"}
_TRANSPOSE_EFFICIENCY = 0.7
_MANY_CHANNELS = 16
"""From here on, channels fill the kernels' vectors."""


class _Neighbours(NamedTuple):
    """For x, w and y in turn, the layouts that need no copy. None where either is as good."""

    free: tuple[Triple | None, ...]
    flows_on: bool
    """Whether the result's readers will take it in either layout."""


@dataclass(frozen=True, eq=False)
class Convolve(Product):
    declared: Triple = ()
    """The layouts that give the values their shapes, once `problem` has others."""

    @property
    def channel_axis(self) -> int:
        return 1 if self.problem.layout[2] == _FIRST else self.result.ndim - 1

    def summary(self) -> tuple[str, str]:
        """Such as `3x3/2 16->32 on 8x56x56`, which has a stride of 2 and a batch of 8."""
        problem = self.problem
        batch, channels, *image = channels_first(problem.input_shape, problem.layout[0])
        taps = channels_first(problem.weight_shape, problem.layout[1])[2:]
        geometry = (
            f"{_by(taps)}{_unless_ones('/', problem.stride)} {channels}->{_channels(problem, 2)}"
        )
        geometry += f" on {_by((batch, *image))}{_unless_ones(', dilation ', problem.dilation)}"
        is_depthwise = problem.groups == channels > 1
        geometry += "" if is_depthwise else _unless_ones(", groups ", (problem.groups,))
        words = ["transposed"] * problem.transposed + ["depthwise" if is_depthwise else "conv"]
        return " ".join(words) + _GRADIENTS.get(problem.direction, ""), geometry

    def by_weights(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        problem, layout = self.problem, self.problem.layout[1]
        first, second, *taps = channels_first(problem.weight_shape, layout)
        shape = (first, second if problem.transposed else 1, *(1,) * len(taps))
        if problem.transposed:  # each input channel has the filters of its own group
            groups = problem.groups
            value = rewriter.add(reshape(value, (groups, 1, second)))
            value = rewriter.add(broadcast(value, (groups, first // groups, second)))
        return rewriter.add(reshape(value, in_layout(shape, layout)))

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        """Zeros around x become its own padding, unless it has a solver, which may take none."""
        problem, pad = self.problem, rewriter.writer(self.inputs[0])
        if not isinstance(pad, Pad) or not pad.adds_zeros or self.solver is not None:
            return None
        order = channels_first(natural(self.result.ndim), problem.layout[0])
        batch, channels, *widths = permuted(pad.widths, order)
        if problem.transposed or problem.direction == "backward_data" or any(batch + channels):
            return None
        padding = tuple(
            (a + c, b + d) for (a, b), (c, d) in zip(widths, problem.padding, strict=True)
        )
        problem = varied(problem, input_shape=pad.inputs[0].shape, padding=padding)
        padded = self.changed(inputs=pad.inputs + self.inputs[1:], problem=problem)
        return rewriter.add(padded.absorbing(pad, self))

    def arranged(self, layouts: Layouts) -> Arrangement:
        problem, triple = self.problem, self.problem.layout
        if layouts.may_move and not isinstance(self.solver, Solution):
            key = problem, self.solver, self.allow, self._neighbours(layouts)
            if key not in layouts.decided:
                layouts.decided[key] = self._best_layouts(key[-1], layouts)
            triple = layouts.decided[key]
        moved = self.changed(problem=_in_layouts(problem, triple), declared=problem.layout)
        first, second, result = moved.orders()
        extras = (None,) * (len(self.inputs) - self.operand_count)
        inputs = (first, second, *[(0,)] * problem.bias, *extras)
        return Arrangement(moved, inputs, (strides_in(self.result.shape, result),))

    def orders(self) -> Sequence[Order]:
        rank, problem = self.result.ndim, self.problem
        places = PLACES[problem.direction]
        return [_order(rank, self.declared[place], problem.layout[place]) for place in places]

    def _neighbours(self, layouts: Layouts) -> _Neighbours:
        problem, result = self.problem, self.result
        free: list[Triple | None] = [None] * 3
        for value, place in zip((*self.inputs[:2], result), PLACES[problem.direction], strict=True):
            strides = layouts.wanted.get(value) if value is result else layouts.strides[value]
            if strides is not None and value not in layouts.fixed:
                orders = {
                    to: _order(value.ndim, problem.layout[place], to) for to in (_FIRST, _LAST)
                }
                free[place] = tuple(
                    name for name, order in orders.items() if follows(value.shape, strides, order)
                )
        return _Neighbours(tuple(free), result not in layouts.wanted)

    def _best_layouts(self, neighbours: _Neighbours, layouts: Layouts) -> Triple:
        """What was measured comes first, and then the least estimate, copies included."""
        problem, declared, choices = self.problem, self.problem.layout, layouts.choices
        # With nothing to gain from its neighbours, the solver knows best what to transpose.
        if all(free and name in free for free, name in zip(neighbours.free, declared, strict=True)):
            return declared
        in_place = tuple(_FIRST if free == (_FIRST,) else _LAST for free in neighbours.free)
        last: Triple = (_LAST,) * 3
        forms = {
            t: self.changed(problem=_in_layouts(problem, t)) for t in (last, in_place, declared)
        }
        copies_s = {t: _copies_s(problem, t, neighbours, choices.target) for t in forms}
        if layouts.trusts_records:
            times = {triple: choices.measured_s(form) for triple, form in forms.items()}
            if known := {t: s + copies_s[t] for t, s in times.items() if s is not None}:
                return min(known, key=known.__getitem__)
        if in_place == last and min(_channels(problem, 0), _channels(problem, 2)) >= _MANY_CHANNELS:
            return last
        return min(forms, key=lambda triple: choices.estimate_s(forms[triple]) + copies_s[triple])


def _by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _unless_ones(prefix: str, steps: Shape) -> str:
    return "" if set(steps) == {1} else prefix + _by(steps[:1] if len(set(steps)) == 1 else steps)


def _shape(problem: Problem, place: int) -> Shape:
    return (problem.input_shape, problem.weight_shape, problem.output_shape)[place]


def _channels(problem: Problem, place: int) -> int:
    return channels_first(_shape(problem, place), problem.layout[place])[1]


def _copies_s(problem: Problem, triple: Triple, neighbours: _Neighbours, target: Target) -> float:
    pairs = enumerate(zip(neighbours.free, triple, strict=True))
    copied = {place for place, (free, name) in pairs if free is not None and name not in free}
    result = PLACES[problem.direction][2]
    # Whatever reads many channels is likely to want them last.
    if (
        neighbours.flows_on
        and triple[result] == _FIRST
        and _channels(problem, result) >= _MANY_CHANNELS
    ):
        copied.add(result)
    sizes = (2 * math.prod(_shape(problem, place)) * problem.dtype.itemsize for place in copied)
    return sum(target.launch_s + memory_time_s(n, target, _TRANSPOSE_EFFICIENCY) for n in sizes)


def _order(rank: int, declared: str, stored: str) -> Order:
    return in_layout(channels_first(natural(rank), declared), stored)


def _in_layouts(problem: Problem, triple: Triple) -> Problem:
    if triple == problem.layout:
        return problem
    x, w = (
        in_layout(channels_first(shape, problem.layout[place]), triple[place])
        for place, shape in enumerate((problem.input_shape, problem.weight_shape))
    )
    return varied(problem, input_shape=x, weight_shape=w, layout=triple)
