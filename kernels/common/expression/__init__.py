"""Typed expressions over numbered operands: a map's body, a reduction's input, an epilogue."""

from graphconv.kernels.common.expression.evaluation import evaluate
from graphconv.kernels.common.expression.operations import ACTIVATIONS, OPERATIONS
from graphconv.kernels.common.expression.rendering import Function, render, value_type
from graphconv.kernels.common.expression.tree import (
    Apply,
    Expression,
    Number,
    Operand,
    apply,
    cast,
    operands_of,
    substitute,
    terms,
)

__all__ = [
    "ACTIVATIONS",
    "OPERATIONS",
    "Apply",
    "Expression",
    "Function",
    "Number",
    "Operand",
    "apply",
    "cast",
    "evaluate",
    "operands_of",
    "render",
    "substitute",
    "terms",
    "value_type",
]
