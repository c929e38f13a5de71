"""Writes a network into a Graph, for inputs of fixed shapes."""

import re
from collections.abc import MutableMapping
from typing import Any

from graphconv.errors import ProblemError
from graphconv.onnx.builder import Builder
from graphconv.onnx.network import Block, Network, Node
from graphconv.onnx.operators import OPERATORS

_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What an operator raises when its operands or attributes do not go together."""
_GRAPH_PREFIX = re.compile(r"""^in (['"]).*?\1, """)


def host_inputs(network: Network) -> tuple[str, ...]:
    """Those whose values decide a shape."""
    needed: set[str] = set()
    for node in reversed([*network.body.walk()]):
        operator = OPERATORS[node.operator]
        needed.update(operator.host_inputs(node))
        if needed.intersection(filter(None, node.outputs)):
            needed.update(node.inputs[: operator.data_inputs])
            needed.update(name for branch in node.branches for name in branch.outputs)
    return tuple(name for name in network.inputs if name in needed)


def translate(builder: Builder, block: Block, values: MutableMapping[str, Any]) -> list[Any]:
    """The block's outputs. `values` has what it reads from outside, and gains the rest."""
    for node in block.nodes:
        results = _results(builder, node, values)
        if isinstance(results, Block):
            results = tuple(translate(builder, results, values))
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise ProblemError(
                f"node {node.name!r} ({node.operator}) names {len(node.outputs)} outputs, "
                f"but has {len(results)}"
            )
        values.update(zip(node.outputs, results, strict=False))
    return [values[name] for name in block.outputs]


def _results(builder: Builder, node: Node, values: MutableMapping[str, Any]) -> Any:
    builder.node, inputs = node, [values[name] if name else None for name in node.inputs]
    builder.graph._layer = node.name
    try:
        return OPERATORS[node.operator].apply(builder, inputs, node.attributes)
    except _MISFITS as error:
        reason = _GRAPH_PREFIX.sub("", str(error))
        shapes = " and ".join(str(v.shape) for v in inputs[:4] if v is not None)
        raise ProblemError(f"in node {node.name!r} ({node.operator} of {shapes}), {reason}") from (
            None if isinstance(error, ProblemError) else error
        )
