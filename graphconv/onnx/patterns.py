"""Finds the operators that exports to older opsets spell out, and which have better kernels whole.

A layer norm in steps takes three launches, and its variance can overflow float16. Only the last
node of a match is replaced: the planner drops the others, unless something else reads them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from graphconv.onnx.network import Array, Network, Node

Pattern: TypeAlias = str | float | tuple[Any, ...]
"""A name for any value, a constant, or an operator and the patterns of its first inputs."""
Match: TypeAlias = Mapping[str, Any]
"""The value that each name stands for, and under "nodes" those that matched."""

_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_LAYER_NORMS = [
    ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", squares), "epsilon")))
    for squares in (("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED))
]
_SHIFTED = ("Sub", "x", ("ReduceMax", "x"))
_TOTAL = ("ReduceSum", ("Exp", _SHIFTED))
_SOFTMAXES = {
    "Softmax": ("Div", ("Exp", _SHIFTED), _TOTAL),
    "LogSoftmax": ("Sub", _SHIFTED, ("Log", _TOTAL)),
}
_GELUS = [
    pattern
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))
    for gate in [("Add", ("Erf", scaled), 1.0)]
    for pattern in (
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
        ("Mul", ("Mul", gate, 0.5), "x"),
    )
]


def with_whole_operators(network: Network) -> Network:
    matcher = _Matcher(network)
    nodes = (
        matcher.gelu(node) or matcher.layer_norm(node) or matcher.softmax(node) or node
        for node in network.body.nodes
    )
    return replace(network, body=replace(network.body, nodes=tuple(nodes)))


class _Matcher:
    def __init__(self, network: Network) -> None:
        self._constants: Mapping[str, Array] = network.constants
        self._writers = {node.outputs[0]: node for node in network.body.nodes}

    def gelu(self, node: Node) -> Node | None:
        for match in self._all_matches(_GELUS, node):
            attributes = {"approximate": "none"}
            return replace(node, operator="Gelu", inputs=(match["x"],), attributes=attributes)
        return None

    def layer_norm(self, node: Node) -> Node | None:
        for match in self._all_matches(_LAYER_NORMS, node):
            axes, epsilon = self._shared_axes(match), self._number(match["epsilon"])
            if axes and 0 <= epsilon < math.inf:
                whole = replace(node, operator="LayerNormalization", inputs=(match["x"],))
                return replace(whole, attributes={"axes": axes, "epsilon": epsilon})
        return None

    def softmax(self, node: Node) -> Node | None:
        for operator, pattern in _SOFTMAXES.items():
            for match in self._all_matches([pattern], node):
                if axes := self._shared_axes(match):
                    whole = replace(node, operator=operator, inputs=(match["x"],))
                    return replace(whole, attributes={"axes": axes})
        return None

    def _shared_axes(self, match: Match) -> tuple[int, ...]:
        axes, *others = {self._axes(n) for n in match["nodes"] if n.operator.startswith("Reduce")}
        return () if others else axes

    def _axes(self, reduction: Node) -> tuple[int, ...]:
        """None, unless they are constant and stay in the result."""
        axes = reduction.attributes.get("axes", ())
        if reduction.inputs[1:] and reduction.inputs[1] in self._constants:
            axes = self._constants[reduction.inputs[1]].ravel().tolist()
        return tuple(axes) if reduction.attributes["keepdims"] else ()

    def _number(self, value: str) -> float:
        constant = self._constants.get(value)
        return math.nan if constant is None or constant.ndim else float(constant)

    def _all_matches(self, patterns: list[Any], node: Node) -> Iterator[Match]:
        for pattern in patterns:
            yield from self._matches(pattern, node.outputs[0], {"nodes": ()})

    def _matches(self, pattern: Pattern, value: str, match: Match) -> Iterator[Match]:
        if isinstance(pattern, str):
            if match.get(pattern, value) == value:
                yield {**match, pattern: value}
        elif isinstance(pattern, float):
            if math.isclose(self._number(value), pattern, rel_tol=1e-6):
                yield match
        elif (node := self._writers.get(value)) and node.operator == pattern[0]:
            commutes = node.operator in ("Add", "Mul")
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
                found: list[Match] = [{**match, "nodes": (*match["nodes"], node)}]
                for part, operand in zip(pattern[1:], inputs, strict=False):
                    found = [more for some in found for more in self._matches(part, operand, some)]
                yield from found
