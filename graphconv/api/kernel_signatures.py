"""Holds a user's kernel to its declared parameters. A driver takes any 8 bytes for a pointer."""

import re
from typing import Any

import pyopencl as cl

from graphconv.errors import ProblemError
from graphconv.graph.dataflow import UserKernel
from graphconv.scheduler.programs import make_kernel

_SPACES = cl.kernel_arg_address_qualifier


def signature_of(kernel: UserKernel) -> tuple[str, ...]:
    """What each argument is."""
    kinds = {"f": "a float", "i": "an integer", "u": "an integer"}
    scalars = (kinds.get(scalar.dtype.kind, "a value") for scalar in kernel.scalars)
    return *["a tensor"] * (len(kernel.inputs) + len(kernel.outputs)), *scalars


def check_signature(kernel: UserKernel, built: cl.Program) -> None:
    given = signature_of(kernel)
    declared = _parameters(built, kernel.function)
    if len(declared) != len(given):
        return  # binding the kernel reports a wrong name or count
    for index, (kind, (name, accepted)) in enumerate(zip(given, declared, strict=True)):
        if kind not in accepted:
            raise ProblemError(
                f"parameter {index} of {kernel.function!r} is '{name}', but node {kernel.name!r} "
                f"passes {kind}; declare global pointers for the inputs, then for the outputs, "
                "and then values of the scalars' types"
            )


def _parameters(built: cl.Program, function: str) -> list[tuple[str, set[str]]]:
    """Each one's declaration and what it takes. Empty if the driver cannot say."""
    if not isinstance(vars(built).get("_source"), str):
        return []  # OpenCL promises nothing for a program that was loaded from a binary
    info = cl.kernel_arg_info
    try:
        kernel = make_kernel(built, function)
        rows: list[list[Any]] = [
            [
                kernel.get_arg_info(i, key)
                for key in (info.ADDRESS_QUALIFIER, info.TYPE_NAME, info.NAME)
            ]
            for i in range(kernel.num_args)
        ]
    except cl.Error:
        return []
    return [
        (f"{'local ' * (space == _SPACES.LOCAL)}{type_name} {name}", _accepted(space, type_name))
        for space, type_name, name in rows
    ]


def _accepted(space: int, type_name: str) -> set[str]:
    if space == _SPACES.LOCAL:
        return set()
    if space in (_SPACES.GLOBAL, _SPACES.CONSTANT):
        return {"a tensor"}
    if type_name in ("half", "float", "double"):
        return {"a float", "a value"}
    if re.fullmatch("u?(char|short|int|long)", type_name):
        return {"an integer", "a value"}
    return {"a float", "an integer", "a value"}
