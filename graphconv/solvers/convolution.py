"""A problem as solvers see it: strided views, with transposition already swapped away."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from graphconv.kernels.common.expression import Operand, apply, substitute
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE, Chain, Epilogue, Frame
from graphconv.problem.options import Shape, channels_first
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType, Tensor
from graphconv.solvers.chains import epilogue_of

_RESULTS = {"forward": "y", "backward_data": "x", "backward_weights": "w"}
_SWAPPED = {"forward": "backward_data", "backward_data": "forward"}


@dataclass(frozen=True)
class Convolution:
    """y[n, g, k, position] pairs with x[n, g, c, cell] through w[k, g, c, tap].

    The direction says which of the three is the result. Each stands for its gradient too.
    """

    direction: str
    batch: int
    groups: int
    channels: int
    """c, in one group."""
    features: int
    """k, in one group."""
    windows: tuple[Window, ...]
    x: Strided
    w: Strided
    y: Strided
    labels: Mapping[str, str]
    """What the user calls "x", "w" and "y", for naming nodes."""
    epilogue: Epilogue = NO_EPILOGUE
    """None in backward_weights. Its operands have the indices of `shape`."""

    @property
    def rank(self) -> int:
        return len(self.windows)

    @property
    def result_role(self) -> str:
        """Which of "x", "w" and "y" is written."""
        return _RESULTS[self.direction]

    @property
    def operand_roles(self) -> list[str]:
        return [role for role in "xyw" if role != self.result_role]

    @cached_property
    def result(self) -> Strided:
        """Its tensor has the operands' type or their accumulator's."""
        return self.view(self.result_role)

    @property
    def dtype(self) -> DType:
        """Of the operands."""
        return self.view(self.operand_roles[0]).tensor.dtype

    @cached_property
    def sizes(self) -> Shape:
        return tuple(window.size for window in self.windows)

    @cached_property
    def positions(self) -> Shape:
        return tuple(window.positions for window in self.windows)

    @cached_property
    def taps(self) -> Shape:
        return tuple(window.taps for window in self.windows)

    def view(self, role: str) -> Strided:
        return {"x": self.x, "w": self.w, "y": self.y}[role]

    def shape(self, role: str) -> Shape:
        """The counts of a view's indices: [outer, group, channel, *axes]."""
        if role == "w":
            return (self.features, self.groups, self.channels, *self.taps)
        if role == "x":
            return (self.batch, self.groups, self.channels, *self.sizes)
        return (self.batch, self.groups, self.features, *self.positions)

    def size(self, role: str) -> int:
        return math.prod(self.shape(role))

    def with_views(self, **views: Strided) -> "Convolution":
        x, w, y = (views.get(role) or self.view(role) for role in "xwy")
        return replace(self, x=x, w=w, y=y)

    def unstrided(self) -> "Convolution":
        """With x cut down, on each pointwise axis, to the cells that the filter meets."""
        windows = [Window(w.positions, w.positions) if w.is_pointwise else w for w in self.windows]
        steps = (window.stride if window.is_pointwise else 1 for window in self.windows)
        axes = tuple(stride * step for stride, step in zip(self.x.axes, steps, strict=True))
        return replace(self, windows=tuple(windows), x=self.x.restrided(axes=axes))

    def batch_slice(self, index: int, images: int) -> "Convolution":
        """The `index`th run of `images` images. The last may be shorter."""
        first = index * images

        def cut(view: Strided) -> Strided:
            part = (*view.part, ("slice", index)) if view is self.result else view.part
            return replace(view, offset=view.offset + first * view.outer, part=part)

        return replace(self, batch=min(images, self.batch - first), x=cut(self.x), y=cut(self.y))


def convolution_of(
    problem: Problem, tensors: Mapping[str, Tensor | Strided], chain: Chain | None = None
) -> Convolution:
    """`tensors` has the problem's operands and result, by the names that the problem gives them.

    An image may be a slice of a larger tensor of its layout, along the batch or the channels.
    `chain` follows the problem's activation. It and the slices have the problem's order of axes.
    """
    names = (*problem.operands, problem.result[0])
    labels = {name[-1]: name for name in names if name != "bias"}
    layouts = dict(zip("xwy", problem.layout, strict=True))
    given = {"x": problem.input_shape, "w": problem.weight_shape, "y": problem.output_shape}
    shapes = {role: channels_first(given[role], layouts[role]) for role in "xwy"}
    groups, direction = problem.groups, problem.direction

    def indexed(view: Strided, role: str) -> Strided:
        """By the indices [outer, group, channel, *axes]."""
        outer, channel, *axes = channels_first(view.strides, layouts[role])
        shape = shapes[role]
        group = shape[0] // groups * outer if role == "w" else shape[1] // groups * channel
        return replace(view, strides=(outer, group if groups > 1 else 0, channel, *axes))

    def view(role: str) -> Strided:
        found = tensors[labels[role]]
        if isinstance(found, Tensor):
            found = Strided(found, dense_strides(given[role]))
        return indexed(found, role)

    x, y = "yx" if problem.transposed else "xy"
    windows = map(
        Window,
        *(shapes[role][2:] for role in (x, y, "w")),
        problem.stride,
        problem.dilation,
        (before for before, _ in problem.padding),
    )
    conv = Convolution(
        direction=_SWAPPED.get(direction, direction) if problem.transposed else direction,
        batch=shapes["x"][0],
        groups=groups,
        channels=shapes["w"][1],
        features=shapes["w"][0] // groups,
        windows=tuple(windows),
        x=view(x),
        w=view("w"),
        y=view(y),
        labels={"x": labels[x], "w": labels["w"], "y": labels[y]},
    )
    bias = tensors["bias"] if problem.bias else None
    assert not isinstance(bias, Strided)
    if not (chain or problem.activation):
        return replace(conv, epilogue=Epilogue(bias)) if bias else conv

    result = Operand(0, problem.result[2])
    chain = chain or Chain(result)
    activated = apply(problem.activation, result) if problem.activation else result
    operands = tuple(indexed(operand, problem.result[0][-1]) for operand in chain.operands)
    chain = Chain(substitute(chain.expression, {0: activated}), operands)
    frame = Frame(conv.shape(conv.result_role), conv.result.strides, conv.result.offset)
    return replace(conv, epilogue=epilogue_of(chain, frame, bias))
