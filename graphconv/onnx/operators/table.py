"""The table of operators.

An entry is a function of a `Builder`, then of the node's inputs in order, then of its attributes by
name, with the defaults of the node's opset filled in. So one parameter serves an attribute that
later opsets made an input. It returns a value, a tuple of them, or the branch to run.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphconv.onnx.builder import Builder
from graphconv.onnx.files import TYPES, type_name
from graphconv.onnx.network import Node

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    parameters: Sequence[str]
    reads: Sequence[str] = ()
    """The parameters whose values must be known while planning."""
    ignores: Sequence[str] = ()
    """Attributes that change nothing for the types that graphconv has."""
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """For attributes, the values that are supported."""
    data_inputs: int | None = None
    """Of the inputs after so many, only shapes and types count."""

    def apply(self, builder: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        options = {name: value for name, value in attributes.items() if name in self.parameters}
        return self.function(builder, *inputs, **options)

    def host_inputs(self, node: Node) -> list[str]:
        pairs = zip(self.parameters, node.inputs, strict=False)
        return [value for parameter, value in pairs if parameter in self.reads]

    def faults(self, node: Node, given: Mapping[str, Any]) -> Iterator[str]:
        """A later opset may add attributes and inputs, which must not pass unheeded."""
        for name, value in given.items():
            if name not in self.parameters and name not in self.ignores:
                yield f"attribute {name}"
            elif name in self.choices and value not in [*self.choices[name]]:
                yield f"{name}={type_name(value) if self.choices[name] is TYPES else value}"
        if len(node.inputs) > len(self.parameters) and "operands" not in self.parameters:
            yield f"{len(node.inputs)} inputs"


OPERATORS: dict[str, Operator] = {}


def operator(
    names: str,
    *,
    reads: str = "",
    ignores: str = "",
    attributes: Sequence[str] = (),
    data_inputs: int | None = None,
    **choices: Collection[Any],
) -> Callable[[F], F]:
    """Enters a function for each of `names`. Spaces part these, as in `reads` and `ignores`.

    `attributes` are those that the function takes as `**` keywords.
    """

    def enter(function: F) -> F:
        parameters = [*inspect.signature(function).parameters, *attributes][1:]
        entry = Operator(function, parameters, reads.split(), ignores.split(), choices, data_inputs)
        OPERATORS.update(dict.fromkeys(names.split(), entry))
        return function

    return enter


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a rank of {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {axes} name one twice")
    return found


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies to one axis, counted from the first."""
    return (*[slice(None)] * axis, index)
