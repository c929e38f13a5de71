"""A convolution and its gradients as PyTorch operators, with their fake and `vmap` rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphconv import sync
from graphconv.problem.options import LayoutName
from graphconv.torch.tensors import as_array, as_tensor, is_channels_last, layout_of, strides_for

_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, "
    "SymInt[] output_padding, SymInt groups"
)


class Geometry(NamedTuple):
    """The operators' arguments after their tensors. Each list has an entry for each axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    """Before each axis, and then after each."""
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    @property
    def options(self) -> dict[str, Any]:
        """As graphconv's functions take them."""
        rank = len(self.stride)
        return {
            "stride": tuple(self.stride),
            "padding": tuple(zip(self.padding[:rank], self.padding[rank:], strict=True)),
            "dilation": tuple(self.dilation),
            "transposed": self.transposed,
            "output_padding": tuple(self.output_padding),
            "groups": self.groups,
        }

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> list[int]:
        """The sizes may be symbolic."""
        rank, shape = len(self.stride), [x[0], w[1] * self.groups if self.transposed else w[0]]
        for axis, step in enumerate(self.stride):
            reach = (w[2 + axis] - 1) * self.dilation[axis] + 1
            reach -= self.padding[axis] + self.padding[rank + axis]
            if self.transposed:
                shape.append((x[2 + axis] - 1) * step + reach + self.output_padding[axis])
            else:
                shape.append((x[2 + axis] - reach) // step + 1)
        return shape


def _output_layout(x: Tensor, w: Tensor) -> LayoutName:
    """PyTorch's rule. It runs 1D as 2D on a contiguous x, and float64 in 3D in one format."""
    if x.dtype == torch.float64 and x.dim() == 5:
        return "NCHW"
    deciding = (w.unsqueeze(2),) if x.dim() == 3 else (x, w)
    return "NHWC" if any(map(is_channels_last, deciding)) else "NCHW"


@torch.library.custom_op(
    "graphconv::convolution",
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor",
)
def convolution(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    output = _output_layout(x, w)
    layout = (layout_of(x, output), layout_of(w, output), output)
    operands = (
        as_array(x, layout[0]),
        as_array(w, layout[1]),
        None if bias is None else as_array(bias),
    )
    return as_tensor(sync.forward(*operands, layout=layout, **Geometry(*geometry).options), output)


@convolution.register_fake
def _fake_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    geometry = Geometry(*arguments)
    taken = w.shape[0] if geometry.transposed else w.shape[1] * geometry.groups
    torch._check(x.shape[1] == taken, lambda: f"input has {x.shape[1]} channels, not {taken}")  # type: ignore[no-untyped-call]
    shape = geometry.output_shape(x.shape, w.shape)
    return x.new_empty_strided(shape, strides_for(shape, _output_layout(x, w)))


@torch.library.custom_op(
    "graphconv::convolution_backward",
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor dy, bool[] needs, {_GEOMETRY}) -> Tensor[]",
)
def convolution_backward(
    x: Tensor, w: Tensor, dy: Tensor, needs: Sequence[bool], *geometry: Any
) -> list[Tensor]:
    """Those of dx, dw and db that are needed."""
    output = _output_layout(x, w)
    layout = (layout_of(x, output), layout_of(w, output), layout_of(dy, output))
    operands = map(as_array, (x, w, dy), layout)
    options = Geometry(*geometry).options
    found = sync.backward(*operands, needs=tuple(needs), layout=layout, **options)
    forms = zip(found, (*layout[:2], "NCHW"), (x, w, None), strict=True)
    return [as_tensor(array, order, like) for array, order, like in forms if array is not None]


@convolution_backward.register_fake
def _fake_gradients(
    x: Tensor, w: Tensor, dy: Tensor, needs: Sequence[bool], *geometry: Any
) -> list[Tensor]:
    output = _output_layout(x, w)
    dx, dw = (
        t.new_empty_strided(t.shape, strides_for(t.shape, layout_of(t, output), t)) for t in (x, w)
    )
    found = zip((dx, dw, dy.new_empty(dy.shape[1])), needs, strict=True)
    return [gradient for gradient, is_needed in found if is_needed]


def _as_groups(tensor: Tensor, mapped: int | None, count: int, axis: int) -> Tensor:
    """The `count` tensors of a `vmap`, one after another along `axis`."""
    stacked = tensor.expand(count, *tensor.shape) if mapped is None else tensor.movedim(mapped, 0)
    return stacked.movedim(0, axis).flatten(axis, axis + 1)


def _mapped_convolution(
    info: Any, axes: Sequence[Any], x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any
) -> tuple[Tensor, int]:
    count = info.batch_size
    if axes[1] is None and axes[2] is None:
        x = x.movedim(axes[0], 0)
        return convolution(x.flatten(0, 1), w, bias, *geometry).unflatten(0, x.shape[:2]), 0
    x, w = _as_groups(x, axes[0], count, 1), _as_groups(w, axes[1], count, 0)
    bias = None if bias is None else _as_groups(bias, axes[2], count, 0)
    y = convolution(x, w, bias, *geometry[:-1], geometry[-1] * count)
    return y.unflatten(1, (count, -1)), 1


def _mapped_gradients(
    info: Any, axes: Sequence[Any], x: Tensor, w: Tensor, dy: Tensor, needs: Any, *geometry: Any
) -> tuple[list[Tensor], list[int]]:
    count = info.batch_size
    operands = map(_as_groups, (x, w, dy), axes, [count] * 3, (1, 0, 1))
    found = convolution_backward(*operands, needs, *geometry[:-1], geometry[-1] * count)
    places = [axis for axis, is_needed in zip((1, 0, 0), needs, strict=True) if is_needed]
    return [t.unflatten(axis, (count, -1)) for t, axis in zip(found, places, strict=True)], places


if hasattr(convolution, "register_vmap"):  # from PyTorch 2.5
    convolution.register_vmap(_mapped_convolution)
    convolution_backward.register_vmap(_mapped_gradients)
