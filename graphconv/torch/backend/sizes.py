"""The shapes of a traced graph, whose sizes may be symbols, in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from graphconv.errors import Error
from graphconv.kernels.common.target import Target
from graphconv.selection.request import check_dtype
from graphconv.torch.aten.builder import Kind
from graphconv.torch.aten.table import Unsupported
from graphconv.torch.tensors import NUMPY_TYPES

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class DataDependent(Exception):
    """A size or a number is known only once some tensor has been computed."""


def symbolic_part(traced: Any, given: Any) -> tuple[Any, ...]:
    """The numbers of an input that may differ from call to call."""
    if isinstance(traced, torch.Tensor):
        return *given.shape, *given.stride()
    return (given,)


def is_symbolic(traced: Any) -> bool:
    numbers = symbolic_part(traced, traced)
    return any(isinstance(number, SYMBOLIC) for number in numbers)


class Sizes:
    def __init__(self, inputs: Iterable[Node], arguments: Sequence[Any], target: Target) -> None:
        self._target = target
        self._symbols: dict[Any, Any] = {}
        for node, given in zip(inputs, arguments, strict=True):
            if is_symbolic(traced := node.meta.get("val")):
                pairs = zip(
                    symbolic_part(traced, traced), symbolic_part(traced, given), strict=True
                )
                for symbol, number in pairs:
                    if isinstance(symbol, SYMBOLIC) and (name := symbol.node.expr).is_Symbol:
                        self._symbols[name] = name.subs(name, number)  # as one of SymPy's numbers

    def number(self, traced: Any) -> Any:
        if not isinstance(traced, SYMBOLIC):
            return traced
        value = traced.node.expr.xreplace(self._symbols)
        if value.free_symbols:
            raise DataDependent
        return traced.node.pytype(value)

    def kind(self, traced: torch.Tensor) -> Kind:
        """Raises Unsupported for a tensor that the device cannot hold."""
        shape = tuple(map(self.number, traced.shape))
        dtype = NUMPY_TYPES.get(traced.dtype)
        if dtype is None or traced.layout != torch.strided or not traced.is_cpu:
            raise Unsupported
        try:
            check_dtype(dtype, self._target)
        except Error:
            raise Unsupported from None
        return Kind(shape, dtype, tuple(map(self.number, traced.stride())))
