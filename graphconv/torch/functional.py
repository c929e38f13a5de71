"""The convolutions of `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.fx
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from graphconv.errors import ProblemError
from graphconv.problem.options import Shape, is_sequence, shown
from graphconv.problem.problem import Problem
from graphconv.torch.autograd import convolve

Sizes: TypeAlias = int | Sequence[int]

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_TYPES = (*_AUTOCAST_TYPES, torch.float64, torch.complex64, torch.complex128)


class Convolution:
    """As `torch.nn.functional.conv1d`, `conv2d` or `conv3d`, for CPU tensors."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.__name__ = f"conv{rank}d"

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        sizes = {"stride": stride, "padding": padding, "dilation": dilation}
        return _apply(self._rank, input, weight, bias, sizes, groups)


class TransposedConvolution:
    """As `torch.nn.functional.conv_transpose1d`, `2d` or `3d`, for CPU tensors."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.__name__ = f"conv_transpose{rank}d"

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        sizes = {"stride": stride, "padding": padding, "dilation": dilation}
        sizes["output_padding"] = output_padding
        return _apply(self._rank, input, weight, bias, sizes, groups)


conv1d, conv2d, conv3d = map(Convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(TransposedConvolution, (1, 2, 3))


def _apply(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, sizes: dict[str, Any], groups: int
) -> Tensor:
    # Outside autograd, so that a subclass of Tensor gets a result that it may change in place.
    if not torch.compiler.is_compiling() and has_torch_function_variadic(x, w, bias):
        y: Tensor = handle_torch_function(_apply, (x, w, bias), rank, x, w, bias, sizes, groups)
        return y
    x, w = _operand("input", x, rank + 1, rank + 2), _operand("weight", w, rank + 2)
    bias = None if bias is None else _operand("bias", bias, 1)
    for name, tensor in (("weight", w), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise ProblemError(
                f"input is {x.dtype}, but {name} is {tensor.dtype}; cast with .to({x.dtype})"
            )
    geometry = {name: _per_axis(name, value, rank) for name, value in sizes.items()}
    geometry |= {"groups": groups, "transposed": "output_padding" in sizes}
    batch = x.unsqueeze(0) if x.dim() == rank + 1 else x
    try:
        arguments = _operator_arguments(batch.shape, w.shape, geometry)
        y = (_convolve_complex if x.is_complex() else convolve)(batch, w, bias, arguments)
    except ProblemError as error:
        raise _in_pytorchs_shapes(tuple(x.shape), tuple(w.shape), geometry) or error from None
    return y.squeeze(0) if x.dim() == rank + 1 else y


torch.fx.wrap("_apply")  # one node in a symbolic trace


def _convolve_complex(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    real = convolve(x.real, w.real, None if bias is None else bias.real, geometry)
    imaginary = convolve(x.real, w.imag, None if bias is None else bias.imag, geometry)
    return torch.complex(
        real - convolve(x.imag, w.imag, None, geometry),
        imaginary + convolve(x.imag, w.real, None, geometry),
    )


def _operator_arguments(x: Shape, w: Shape, geometry: dict[str, Any]) -> tuple[Any, ...]:
    """Plain integers are passed on unchecked, by code that `torch.compile` can follow."""
    rank, padding, groups = len(x) - 2, geometry["padding"], geometry["groups"]
    stride, dilation, extra, before = [
        _integers(geometry.get(name, 0), rank)
        for name in ("stride", "dilation", "output_padding", "padding")
    ]
    after = before
    if isinstance(padding, str) and stride and dilation and not geometry["transposed"]:
        if padding == "valid":
            before = after = [0] * rank
        elif padding == "same" and min(stride) > 0:
            axes = zip(x[2:], w[2:], stride, dilation, strict=True)
            totals = [max((taps - 1) * gap - (n - 1) % step, 0) for n, taps, step, gap in axes]
            before, after = [n // 2 for n in totals], [n - n // 2 for n in totals]
    if stride and dilation and extra and before and type(groups) is int:
        return stride, before + after, dilation, geometry["transposed"], extra, groups
    checked = Problem("forward", tuple(map(int, x)), tuple(map(int, w)), **geometry)
    widths = [pair[side] for side in (0, 1) for pair in checked.padding]
    extras = checked.transposed, checked.output_padding, checked.groups
    return checked.stride, widths, checked.dilation, *extras


def _integers(value: Any, rank: int) -> list[int]:
    """Empty unless `value` has a plain integer for each axis."""
    entries = list(value) if isinstance(value, tuple) else [value] * rank
    return entries if all(type(n) is int and 0 <= n < 2**31 for n in entries) else []


def _in_pytorchs_shapes(x: Shape, w: Shape, geometry: dict[str, Any]) -> ProblemError | None:
    """What is wrong with the shapes, if anything. graphconv saw them in their memory's order."""
    batched, groups = x if len(x) == len(w) else (1, *x), geometry["groups"]
    if isinstance(groups, int) and groups > 0:
        taken = w[0] if geometry["transposed"] else w[1] * groups
        if batched[1] != taken:
            form = "C, K/groups" if geometry["transposed"] else "K, C/groups"
            return ProblemError(
                f"input of shape {x} has {batched[1]} channels, but weight of shape {w} with "
                f"groups={groups} takes {taken}; give weight as ({form}, ...) for C input channels"
            )
        if w[0] % groups:
            return ProblemError(
                f"groups is {groups}, which does not divide the {w[0]} filters of weight of shape "
                f"{w}; use a divisor of both channel counts"
            )
    try:
        Problem("forward", batched, w, **geometry)
    except ProblemError as error:
        return error
    return None


def _operand(name: str, tensor: object, *dimensions: int) -> Tensor:
    """Checked, and in the type that autocast asks for."""
    if not isinstance(tensor, Tensor):
        raise ProblemError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise ProblemError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; pass a dense CPU tensor, "
            "which graphconv moves to its own device"
        )
    if tensor.dtype not in _TYPES:
        raise ProblemError(f"{name} is {tensor.dtype}; cast it to {' or '.join(map(str, _TYPES))}")
    if tensor.dim() not in dimensions:
        wanted = " or ".join(map(str, dimensions))
        raise ProblemError(f"{name} has shape {tuple(tensor.shape)}; give it {wanted} dimensions")
    if torch.is_autocast_enabled("cpu") and tensor.dtype in _AUTOCAST_TYPES:
        return tensor.to(torch.get_autocast_dtype("cpu"))
    return tensor


def _per_axis(name: str, value: Any, rank: int) -> Any:
    """PyTorch repeats a sequence of one, and has no (before, after) in 1D."""
    if not is_sequence(value):
        return value
    if len(value) not in (1, rank):
        raise ProblemError(f"{name} is {shown(value)}; give one integer, or one for each axis")
    return value[0] if len(value) == 1 else tuple(value)
