"""Refuses a user's kernel that a driver would launch, and then crash or compute nonsense."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from graphconv.errors import DeviceError, ProblemError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.user_kernel import UserKernel
from graphconv.scheduler.device.native import make_kernel
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.engine import Engine

_SPACES = cl.kernel_arg_address_qualifier
_TENSOR = "a tensor"
_PLAIN_TYPES: dict[str, DType] = {
    "char": np.dtype("int8"),
    "uchar": np.dtype("uint8"),
    "short": np.dtype("int16"),
    "ushort": np.dtype("uint16"),
    "int": np.dtype("int32"),
    "uint": np.dtype("uint32"),
    "long": np.dtype("int64"),
    "ulong": np.dtype("uint64"),
    "half": np.dtype("float16"),
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
}


class _Parameter(NamedTuple):
    space: int
    type_name: str
    name: str

    def __str__(self) -> str:
        return f"{'local ' * (self.space == _SPACES.LOCAL)}{self.type_name} {self.name}"


def check_user_kernels(flow: Dataflow, engine: Engine) -> None:
    """Waits for their builds. One that fails is reported later, with its node."""
    kernels = (op for op in reversed(flow.operations) if isinstance(op, UserKernel))
    for kernel in {(k.program, k.function, _signature(k)): k for k in kernels}.values():
        build = engine.programs.get(kernel.program)
        if not build.exception():
            _check_signature(kernel, build.result())
            _check_local_memory(kernel, build.result(), engine)


def _check_local_memory(kernel: UserKernel, built: cl.Program, engine: Engine) -> None:
    """PoCL launches a kernel that takes too much. NVIDIA has more than it says, and checks."""
    info = engine.info
    try:
        compiled = make_kernel(built, kernel.function)
        taken = compiled.get_work_group_info(
            cl.kernel_work_group_info.LOCAL_MEM_SIZE, engine.device
        )
    except cl.Error:
        return  # binding the kernel reports a wrong name
    if taken > info.local_bytes and info.compute_capability is None:
        raise DeviceError(
            f"node {kernel.name!r} takes {taken:,} bytes of local memory, but {info.name} has "
            f"{info.local_bytes:,}: make the local arrays of {kernel.function!r} smaller"
        )


def _signature(kernel: UserKernel) -> tuple[tuple[str, DType], ...]:
    """What each argument is, and its type."""
    kinds = {"f": "a float", "i": "an integer", "u": "an integer"}
    tensors = ((_TENSOR, tensor.dtype) for tensor in kernel.inputs + kernel.outputs)
    return *tensors, *((kinds.get(s.dtype.kind, "a value"), s.dtype) for s in kernel.scalars)


def _check_signature(kernel: UserKernel, built: cl.Program) -> None:
    given = _signature(kernel)
    declared = _parameters(built, kernel.function)
    if len(declared) != len(given):
        return  # binding the kernel reports a wrong name or count
    for index, (argument, parameter) in enumerate(zip(given, declared, strict=True)):
        if mismatch := _mismatch(parameter, *argument):
            raise ProblemError(
                f"parameter {index} of {kernel.function!r} is '{parameter}', "
                f"but node {kernel.name!r} passes {mismatch}"
            )


def _mismatch(parameter: _Parameter, kind: str, dtype: DType) -> str | None:
    """What is passed and the remedy, if it does not suit `parameter`."""
    if kind not in _accepted(parameter):
        return (
            f"{kind}; declare global pointers for the inputs, then for the outputs, "
            "and then values of the scalars' types"
        )
    parts = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?\s*\*?", parameter.type_name)
    if not parts or parts[1] not in _PLAIN_TYPES:
        return None  # a struct or a typedef, of which the driver tells only the name
    element, lanes = _PLAIN_TYPES[parts[1]], int(parts[2] or 1)
    if kind == _TENSOR:
        if lanes > 1 or _can_view(dtype, element):
            return None
        return (
            f"a tensor of {dtype}; make the tensor {element}, or declare a pointer to its type "
            "and cast that in the kernel"
        )
    size = element.itemsize * (4 if lanes == 3 else lanes)
    if size == dtype.itemsize:
        return None
    remedy = f"np.{element}(...)" if lanes == 1 else f"pyopencl.cltypes.make_{parts[0]}(...)"
    return f"a {dtype} of {dtype.itemsize} bytes where it takes {size}; pass {remedy}"


def _can_view(stored: DType, element: DType) -> bool:
    """Whether a kernel may mean to see a tensor of `stored` through a pointer to `element`."""
    if stored == element or element.itemsize == 1 or stored == np.uint8:  # raw bytes
        return True
    if stored.itemsize == element.itemsize:
        kinds = {stored.kind, element.kind}
        # Raw bits. Kernels often hold a 16-bit float in either kind of short.
        if "u" in kinds or ("i" in kinds and stored.itemsize == 2):
            return True
    if stored.kind == "c":
        return element.kind == "f" and stored.itemsize == 2 * element.itemsize
    # Narrow numbers packed into words.
    return stored.itemsize < 4 if element == np.uint32 else element == np.int32 and stored == "i1"


def _parameters(built: cl.Program, function: str) -> list[_Parameter]:
    """Empty if the driver cannot say."""
    if not isinstance(vars(built).get("_source"), str):
        return []  # a driver need not tell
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
    return [_Parameter(*row) for row in rows]


def _accepted(parameter: _Parameter) -> set[str]:
    if parameter.space == _SPACES.LOCAL:
        return set()
    if parameter.space in (_SPACES.GLOBAL, _SPACES.CONSTANT):
        return {_TENSOR}
    if parameter.type_name not in _PLAIN_TYPES:
        return {"a float", "an integer", "a value"}
    return {"a float" if _PLAIN_TYPES[parameter.type_name].kind == "f" else "an integer", "a value"}
