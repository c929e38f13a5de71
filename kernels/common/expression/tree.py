"""Expressions as immutable graphs. Their cost follows the distinct terms, however often used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import DTypeLike

from graphconv.kernels.common.dtypes import BOOL, KERNEL_NAMES, is_float
from graphconv.kernels.common.expression.operations import OPERATIONS
from graphconv.scheduler.plan.tasks import DType

CAST = "cast"


@dataclass(frozen=True)
class Operand:
    """A cell of the operand with this index."""

    index: int
    dtype: DType


@dataclass(frozen=True)
class Number:
    """A value, rounded to its type. It is a kernel argument, so it is no part of the program."""

    value: float = field(compare=False)
    dtype: DType
    _bits: bytes = field(init=False, repr=False)
    """What is compared: NaN equals itself, and the two zeros differ."""

    def __post_init__(self) -> None:
        try:
            with np.errstate(over="ignore"):
                cell = np.array(self.value, self.dtype)
            fits = is_float(self.dtype) or cell.item() == self.value
        except (OverflowError, ValueError):
            fits = False
        if not fits:
            raise ValueError(f"{self.dtype} cannot hold the number {self.value}")
        object.__setattr__(self, "value", cell.item())
        object.__setattr__(self, "_bits", cell.tobytes())


@dataclass(frozen=True, eq=False)
class Apply:
    """A row of `OPERATIONS`, or a cast. `apply` and `cast` make these, and check the types."""

    operation: str
    arguments: tuple["Expression", ...]
    dtype: DType

    def __post_init__(self) -> None:
        hash(self)  # now, while the arguments' hashes are known, so that it never recurses

    @cached_property
    def _hash(self) -> int:
        return hash((self.operation, self.arguments, self.dtype))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        pending: list[tuple[object, object]] = [(self, other)]
        seen = set()
        while pending:
            a, b = pending.pop()
            if a is b or (id(a), id(b)) in seen:
                continue
            seen.add((id(a), id(b)))
            if isinstance(a, Apply) and isinstance(b, Apply):
                if (a._hash, a.operation, a.dtype) != (b._hash, b.operation, b.dtype):
                    return False
                pending += zip(a.arguments, b.arguments, strict=True)
            elif isinstance(a, Apply) or isinstance(b, Apply) or a != b:
                return False
        return True


Expression = Operand | Number | Apply
_shared = lru_cache(maxsize=1024)(Apply)
"""Networks repeat their terms, and those that are one object compare at once."""


def apply(operation: str, *arguments: Expression | float) -> Expression:
    """`operation` of arguments that have one type, which Python numbers take too.

    The first argument of `where` is a bool. Raises ValueError for types that do not fit.
    """
    row = OPERATIONS[operation]
    if len(arguments) != row.arity:
        raise ValueError(f"{operation} takes {row.arity} operands, not {len(arguments)}")
    conditions = _alike(operation, arguments[: row.conditions], BOOL)
    values = _alike(operation, arguments[row.conditions :])
    dtype = values[0].dtype
    if row.template(dtype) is None:
        raise ValueError(f"{operation} does not take {dtype}; cast its operands first")
    return _shared(operation, conditions + values, BOOL if row.is_test else dtype)


def _alike(
    operation: str, arguments: tuple[Expression | float, ...], dtype: DType | None = None
) -> tuple[Expression, ...]:
    dtypes = [argument.dtype for argument in arguments if isinstance(argument, Expression)]
    if dtype is None and not dtypes:
        raise ValueError(f"{operation} needs an operand that is not a plain number")
    wanted = dtypes[0] if dtype is None else dtype
    for other in dtypes:
        if other != wanted:
            raise ValueError(f"{operation} got {other} where it needs {wanted}; cast that operand")
    return tuple(a if isinstance(a, Expression) else Number(a, wanted) for a in arguments)


def cast(expression: Expression, dtype: DTypeLike) -> Expression:
    """Floats round to nearest even and integers wrap. A float loses its fraction to an integer."""
    dtype = np.dtype(dtype)
    if dtype not in KERNEL_NAMES:
        raise ValueError(f"kernels have no type {dtype}")
    return expression if expression.dtype == dtype else _shared(CAST, (expression,), dtype)


def terms(expression: Expression) -> list[Expression]:
    """Each distinct term once, after its arguments."""
    done: dict[Expression, None] = {}
    pending = [(expression, False)]
    while pending:
        term, is_ready = pending.pop()
        if term in done:
            continue
        if is_ready or not isinstance(term, Apply):
            done[term] = None
        else:
            pending.append((term, True))
            pending += ((argument, False) for argument in reversed(term.arguments))
    return list(done)


def operands_of(expression: Expression) -> list[Operand]:
    """Those that it reads, by index."""
    found = (term for term in terms(expression) if isinstance(term, Operand))
    return sorted(found, key=lambda operand: operand.index)


def substitute(expression: Expression, replacements: Mapping[int, Expression]) -> Expression:
    """Replace the operands with these indices, all at once, by expressions of their types."""
    new: dict[Expression, Expression] = {}
    for term in terms(expression):
        if isinstance(term, Apply):
            new[term] = _shared(term.operation, tuple(new[a] for a in term.arguments), term.dtype)
        else:
            new[term] = replacements.get(term.index, term) if isinstance(term, Operand) else term
            if new[term].dtype != term.dtype:
                raise ValueError(f"{new[term].dtype} cannot stand for an operand of {term.dtype}")
    return new[expression]
