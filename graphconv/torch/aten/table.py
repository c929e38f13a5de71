"""The table from ATen's operators to the rules that build them."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Rule: TypeAlias = Callable[..., Any]
"""Gets the `Builder` and all the operator's arguments in its schema's order.

It returns a value for each result, or None for one that is not wanted. A `Term` is broadcast to the
result's shape and a `GraphTensor` reshaped, and either is cast to its type.
"""
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By `name.overload`, or by `name` for all overloads. Only names outside ATen have a namespace."""


class Unsupported(Exception):
    """Raised for arguments that a rule cannot take. PyTorch then runs the operator."""


def rule(names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_for(operator: object) -> Rule | None:
    name = str(operator).removeprefix("aten.")
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])
