"""Structs that kernels take by value. The `typedef` in the .cl file is their only definition.

    _JOB = Struct("move/unfold.cl", "Job")
    job = _JOB(offset=0, size=[3, 4, 5], count=divisor(7), image={"outer": 12, ...})

A struct may hold no implicit padding, which some drivers refuse. Fill each gap with a field whose
name starts with `unused`: those are zero, and all others must be given.
"""

import math
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from graphconv.kernels.common.source import source_text
from graphconv.scheduler.plan.tasks import DType

_INTEGERS = {"char": "i1", "short": "i2", "int": "i4", "long": "i8"}
_SCALARS = {"float": "f4", "double": "f8", **_INTEGERS}
_SCALARS |= {f"u{name}": code.replace("i", "u") for name, code in _INTEGERS.items()}
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_TYPEDEF = re.compile(r"typedef struct \{([^{}]*)\} (\w+);")
_CONSTANT = re.compile(r"^#define (\w+) (\d+)\s*$", re.MULTILINE)
_LENGTH = re.compile(r"\[(\w+)\]")


class Struct:
    """The struct `name` of a .cl file or of one that it includes.

    An array's length is a number, a macro that the file defines as one, or one of `lengths`.
    A text in `lengths` is the scalar type that a type of that name stands for.
    """

    def __init__(self, path: str, name: str, **lengths: int | str) -> None:
        self._path, self._name, self._lengths = path, name, lengths

    @cached_property
    def dtype(self) -> DType:
        bodies, constants = _declarations(self._path)
        return _layout(self._name, bodies, constants | self._lengths)

    def __call__(self, **fields: Any) -> np.void:
        """A kernel argument. A nested struct is a dict, a named tuple or another call's result."""
        holder = np.zeros(1, self.dtype)
        holder[0] = _ordered(fields, self.dtype)
        value: np.void = holder[0]
        return value


@cache
def _declarations(path: str) -> tuple[dict[str, str], dict[str, int]]:
    text = _COMMENT.sub("", source_text(path))
    bodies = {name: body for body, name in _TYPEDEF.findall(text)}
    return bodies, {name: int(value) for name, value in _CONSTANT.findall(text)}


def _layout(name: str, bodies: Mapping[str, str], constants: Mapping[str, Any]) -> DType:
    name = constants.get(name, name)
    if name in _SCALARS:
        return np.dtype(_SCALARS[name])
    if name not in bodies:
        raise TypeError(f"{name} is neither a struct nor a scalar of a fixed size")
    fields = []
    for declaration in bodies[name].split(";")[:-1]:
        kind, declarators = declaration.split(None, 1)
        element = _layout(kind, bodies, constants)
        for declarator in declarators.split(","):
            lengths = _LENGTH.findall(declarator)
            shape = tuple(int(n) if n.isdigit() else constants[n] for n in lengths)
            fields.append((declarator.partition("[")[0].strip(), element, shape))
    dtype, end = np.dtype(fields, align=True), 0
    assert dtype.fields is not None
    starts = [*(dtype.fields[field][1] for field, _, _ in fields[1:]), dtype.itemsize]
    for (field, element, shape), start in zip(fields, starts, strict=True):
        end += element.itemsize * math.prod(shape)
        if end != start:
            raise TypeError(f"struct {name} needs `char unused[{start - end}];` after `{field}`")
    return dtype


@cache
def _members(dtype: DType) -> tuple[frozenset[str], tuple[tuple[str, DType | None], ...]]:
    """The names to give, and each field with its type if that is a struct or an array of them."""
    names = dtype.names or ()
    given = frozenset(name for name in names if not name.startswith("unused"))
    return given, tuple((n, dtype[n].base if dtype[n].base.names else None) for n in names)


def _ordered(value: Any, dtype: DType) -> Any:
    """A struct, or an array of them, in the positional form that NumPy takes."""
    if isinstance(value, np.void) or getattr(value, "_fields", None) == dtype.names:
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if not isinstance(value, dict):
        return [_ordered(item, dtype) for item in value]
    given, members = _members(dtype)
    if value.keys() != given:
        missing, unknown = sorted(given - value.keys()), sorted(value.keys() - given)
        raise TypeError(f"a struct lacks the fields {missing}, and has none named {unknown}")
    return tuple(
        value.get(name, 0) if nested is None else _ordered(value[name], nested)
        for name, nested in members
    )
