"""PyTorch's convolution modules on graphconv's kernels. Pickled models name these classes."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, jit, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from graphconv.errors import ProblemError
from graphconv.torch.functional import Convolution, TransposedConvolution

Model = TypeVar("Model", bound=nn.Module)


class _Ordinary(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            widths = self._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, widths, mode=self.padding_mode), (0,)
        convolve = Convolution(len(self.kernel_size))
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _Transposed(_ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        sizes: Any = (self.stride, self.padding, self.kernel_size, rank, self.dilation)
        extra = self._output_padding(input, output_size, *sizes)
        options: Any = (*sizes[:2], extra, self.groups, self.dilation)
        return TransposedConvolution(rank)(input, self.weight, self.bias, *options)


class Conv1d(_Ordinary, nn.Conv1d): ...


class Conv2d(_Ordinary, nn.Conv2d): ...


class Conv3d(_Ordinary, nn.Conv3d): ...


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d): ...


_TWINS: dict[type, type] = {
    twin.__bases__[1]: twin
    for twin in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


_FUNCTIONS = {
    getattr(torch, ours.__name__): ours
    for rank in (1, 2, 3)
    for ours in (Convolution(rank), TransposedConvolution(rank))
}


class _Redirection(TorchFunctionMode):
    """Within it, PyTorch's convolution functions are ours."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))


def _redirected(forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    with _Redirection():
        return forward(*arguments, **named)


def convert(model: Model) -> Model:
    """Make every convolution module in `model` run on graphconv, in place, and return `model`.

    Only their classes change, so parameters, hooks, optimizers and the `state_dict` stay valid.
    """
    if not isinstance(model, nn.Module):
        raise ProblemError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    _check_scripts(model)
    for module in model.modules():
        if not isinstance(module, tuple(_TWINS)) or isinstance(module, _Ordinary | _Transposed):
            continue
        kind: type = type(module)
        if is_parametrized(module):  # its class must stay a direct child of the real one
            module.__class__ = type(kind.__name__, (_twin(kind.__bases__[0]),), dict(vars(kind)))
        else:
            module.__class__ = _twin(kind)
        if isinstance(module, LazyModuleMixin) and module.cls_to_become is not None:
            final: type = module.cls_to_become
            module.cls_to_become = _twin(final)
        if wrapper := vars(module).get("forward"):  # it holds a method of the old class
            vars(module)["forward"] = partial(_redirected, wrapper)
    return model


def _register_fusions() -> None:
    """`fuse_modules` looks its patterns up by their exact classes."""
    with suppress(ImportError):  # PyTorch means to remove it
        from torch.ao.quantization.fuser_method_mappings import _DEFAULT_OP_LIST_TO_FUSER_METHOD

        methods: Any = _DEFAULT_OP_LIST_TO_FUSER_METHOD
        for (first, *rest), method in list(methods.items()):
            if first in _TWINS:
                methods[_TWINS[first], *rest] = partial(_fuse, method, first)


def _fuse(method: Any, kind: type, is_qat: bool, layer: nn.Module, *rest: nn.Module) -> Any:
    layer.__class__ = kind
    try:
        return convert(method(is_qat, layer, *rest))
    finally:
        convert(layer)


def _check_scripts(model: nn.Module) -> None:
    """TorchScript runs its compiled graph, whatever the class of a module."""
    script = getattr(jit, "ScriptModule", ())  # PyTorch has deprecated it
    if isinstance(model, script):
        raise ProblemError(
            "model is a TorchScript module, whose compiled convolutions cannot be replaced; "
            "convert the torch.nn.Module that it was scripted or traced from"
        )
    for name, module in model.named_modules():
        if isinstance(module, script) and re.search(
            r"aten::_?conv", str(getattr(module, "inlined_graph", ""))
        ):
            warnings.warn(
                f"{name!r} is a TorchScript module, so its convolutions stay on PyTorch; "
                "use the torch.nn.Module that it was scripted or traced from",
                RuntimeWarning,
                stacklevel=3,
            )
            return


@cache
def _twin(kind: type) -> Any:
    """A user's subclass keeps its methods, and reaches our kernels where it reached PyTorch's."""
    if kind in _TWINS:
        return _TWINS[kind]
    ours = next(twin for theirs, twin in _TWINS.items() if issubclass(kind, theirs))

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_twin, (kind,), *object.__reduce_ex__(module, 2)[2:]

    twin: Any = type(kind.__name__, (kind, ours), {"__reduce_ex__": reduce})

    @wraps(inherited := twin.forward)
    def forward(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        return _redirected(inherited, module, *arguments, **named)

    twin.forward = forward
    return twin


def _blank_twin(kind: type) -> Any:
    """Pickle cannot find a class that was made at run time by its name."""
    return object.__new__(_twin(kind))


_register_fusions()
