"""The operators' derivatives. Each one's is made of the two, to any order.

`torch.func` and forward mode cannot use a rule that is registered with an operator. So the rules
are those of two `Function`s, through which calls go unless they are being compiled.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from graphconv.torch.operators import convolution, convolution_backward

Gradients: TypeAlias = list[Tensor | None]


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    call: Any = convolution if torch.compiler.is_compiling() else _Convolution.apply
    y: Tensor = call(x, w, bias, *map(_flat, geometry))
    return y


def _gradients(
    x: Tensor, w: Tensor, dy: Tensor, needs: Sequence[bool], geometry: Sequence[Any]
) -> Gradients:
    """dx, dw and db, with None for each that is not needed."""
    call: Any = convolution_backward if torch.compiler.is_compiling() else _Gradients.apply
    found = call(x, w, dy, _flat(needs), *map(_flat, geometry)) if any(needs) else ()
    return _spread(found, needs)


class _Sizes(tuple[Any, ...]):
    """`vmap` takes a plain tuple apart, and then expects a derivative for each entry."""


def _flat(argument: Any) -> Any:
    is_plain = isinstance(argument, list | tuple) and not torch.compiler.is_compiling()
    return _Sizes(argument) if is_plain else argument


def _spread(found: Sequence[Tensor | None], needs: Sequence[bool]) -> Gradients:
    each = iter(found)
    return [next(each) if is_needed else None for is_needed in needs]


def _total(terms: Sequence[Tensor | None]) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


def _change_of_y(
    x: Tensor, w: Tensor, changes: Sequence[Tensor | None], shape: Any, geometry: Sequence[Any]
) -> Tensor | None:
    dx, dw, db = changes
    return _total(
        [
            None if dx is None else convolve(dx, w, None, geometry),
            None if dw is None else convolve(x, dw, None, geometry),
            None if db is None else db.reshape(-1, *[1] * (x.dim() - 2)).expand(shape),
        ]
    )


def _crossed(
    saved: Sequence[Tensor], dx: Tensor | None, dw: Tensor | None, needs: Any, geometry: Any
) -> Gradients:
    """What a change of w does to the gradient of x, and a change of x to that of w."""
    x, w, dy = saved
    needs = (needs[0] and dw is not None, needs[1] and dx is not None, False)
    # In the place of a missing one, x or w gives only the shape.
    operands = (x.detach() if dx is None else dx, w.detach() if dw is None else dw)
    return _gradients(*operands, dy, needs, geometry)


class _Convolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return convolution(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, w, bias, *ctx.geometry = inputs
        ctx.shape, ctx.has_bias = output.shape, bias is not None
        ctx.save_for_backward(x, w)
        ctx.save_for_forward(x, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), geometry = ctx.saved_tensors, ctx.geometry
        needs = (*ctx.needs_input_grad[:2], ctx.has_bias and ctx.needs_input_grad[2])
        return *_gradients(x, w, dy, needs, geometry), *[None] * len(geometry)

    @staticmethod
    def jvp(ctx: Any, *changes: Any) -> Tensor | None:
        x, w = ctx.saved_tensors
        return _change_of_y(x, w, changes[:3], ctx.shape, ctx.geometry)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return tuple(convolution_backward(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, w, dy, ctx.needs, *ctx.geometry = inputs
        ctx.save_for_backward(x, w, dy)
        ctx.save_for_forward(x, w, dy)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        """dx is bilinear in dy and w, and dw in x and dy."""
        saved, geometry, changes = ctx.saved_tensors, ctx.geometry, _spread(given, ctx.needs)
        (x, w, dy), wants = saved, ctx.needs_input_grad
        for_x, for_w, _ = _crossed(saved, changes[0], changes[1], wants, geometry)
        for_dy = _change_of_y(x, w, changes, dy.shape, geometry) if wants[2] else None
        return for_x, for_w, for_dy, None, *[None] * len(geometry)

    @staticmethod
    def jvp(ctx: Any, *changes: Any) -> tuple[Tensor | None, ...]:
        saved, needs, geometry = ctx.saved_tensors, ctx.needs, ctx.geometry
        (x, w, dy), (dx, dw, ddy) = saved, changes[:3]
        direct = [None] * 3 if ddy is None else _gradients(x, w, ddy, needs, geometry)
        totals = map(_total, zip(direct, _crossed(saved, dx, dw, needs, geometry), strict=True))
        shapes = x.shape, w.shape, dy.shape[1:2]
        return tuple(
            x.new_zeros(shape) if total is None else total
            for total, shape, is_needed in zip(totals, shapes, needs, strict=True)
            if is_needed
        )


convolution.register_autograd(_Convolution.backward, setup_context=_Convolution.setup_context)
convolution_backward.register_autograd(
    lambda ctx, given: _Gradients.backward(ctx, *given), setup_context=_Gradients.setup_context
)
