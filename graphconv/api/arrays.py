"""Checks the arrays that callers pass."""

import sys
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import BFLOAT16
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.memory.results import memory_of
from graphconv.scheduler.run.transfers import AnyArray


class _SupportsArray(Protocol):
    def __array__(self) -> Any: ...


class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


HostLike: TypeAlias = HostArray | _SupportsArray | _SupportsDLPack
ArrayLike: TypeAlias = HostLike | Array


def as_array(name: str, value: Any) -> AnyArray:
    """A NumPy or pyopencl array over the memory of `value`."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Array):
        _check_device_array(name, value)
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise ProblemError(f"{name} is a masked array, whose mask would be lost; pass .filled(0)")
    failure: Exception | None = None
    for protocol, convert in _PROTOCOLS:
        if hasattr(value, protocol):
            try:
                return convert(value)
            except Exception as error:
                failure = failure or error
    if failure is not None:
        raise ProblemError(
            f"{name} is a {type(value).__name__} that cannot be read on the host: {failure}"
        ) from failure
    raise ProblemError(
        f"{name} is {'None' if value is None else f'a {type(value).__name__}'}; pass a NumPy "
        "array, a pyopencl array, or a host object with DLPack or __array__"
    )


def as_out(name: str, value: Any, shape: Shape, dtype: DType) -> AnyArray:
    """The array to fill for `value`, which must not be a copy of it."""
    if not isinstance(value, np.ndarray | Array) and not hasattr(value, "__dlpack__"):
        raise ProblemError(
            f"{name} is a {type(value).__name__}; pass a NumPy or pyopencl array to fill, or None"
        )
    array = as_array(name, value)
    check_tensor(name, array, shape, dtype, is_out=True)
    if not array.size:
        return array
    if isinstance(array, np.ndarray):
        writable = array.flags.writeable and (array is value or not array.flags.owndata)
    else:
        memory = memory_of(array)
        writable = not (
            isinstance(memory, cl.MemoryObjectHolder) and memory.flags & cl.mem_flags.READ_ONLY
        )
    if not writable:
        raise ProblemError(f"{name} is read-only; pass a writable array, or None")
    if not array.flags.c_contiguous and _overlaps_itself(array):
        raise ProblemError(
            f"{name} has strides {array.strides}, so that its cells share memory; "
            "pass an array with a place for each"
        )
    return array


def check_tensor(
    name: str, array: AnyArray, shape: Shape, dtype: DType, *, is_out: bool = False
) -> None:
    if array.shape != shape:
        raise ProblemError(
            f"{name} has shape {array.shape}, but the other shapes and the options call for "
            f"{shape}; check them and the layout"
        )
    if array.dtype != dtype and native(array.dtype) != dtype:
        # A cast of an `out` would be a copy, which the caller never sees.
        remedy = (
            f"pass a {dtype} array" if is_out else f"cast it with {name}.astype({dtype.name!r})"
        )
        raise ProblemError(
            f"{name} is {array.dtype}, but must be {dtype} to go with the rest; {remedy}"
        )


def check_numeric(dtype: DType) -> None:
    if dtype.hasobject or dtype.kind in "SUT":
        raise ProblemError(f"array is of type {dtype}; only numbers can go to a device")


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def common_context(arrays: Iterable[tuple[str, object]]) -> cl.Context | None:
    """The one context of the device arrays among `arrays`, if there are any."""
    context, first = None, ""
    for name, array in arrays:
        if isinstance(array, Array):
            if context is None:
                context, first = array.context, name
            elif array.context != context:
                raise ProblemError(
                    f"{first} and {name} are in different OpenCL contexts; "
                    "copy one through the host into the other's"
                )
    return context


def byte_range(array: AnyArray) -> tuple[int, int]:
    """The first byte of a non-empty array and the one past its last, from its first cell."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, sum(reaches) - low + array.dtype.itemsize


def _check_device_array(name: str, array: Array) -> None:
    if array.context is None:
        raise ProblemError(f"{name} has no context; give it a queue with {name}.with_queue(queue)")
    if not array.dtype.isnative:
        raise ProblemError(f"{name} is on the device in the wrong byte order; swap it on the host")
    if not array.size:
        return
    memory = memory_of(array)
    low, high = (0, array.nbytes) if array.flags.c_contiguous else byte_range(array)
    try:
        size = memory.size
    except cl.Error as error:
        raise ProblemError(f"{name}'s buffer has been released; make the array again") from error
    if array.offset + low < 0 or (size is not None and array.offset + high > size):
        raise ProblemError(
            f"{name} reaches from byte {array.offset + low} to {array.offset + high} of a buffer "
            f"of {size}; check its shape, strides and offset"
        )


def _overlaps_itself(array: AnyArray) -> bool:
    extent = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1:
            if stride < extent:
                return True
            extent += (size - 1) * stride
    return False


def _from_dlpack(value: Any) -> HostArray:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        # DLPack would drop a lazy negation, and NumPy's reader has no bfloat16.
        is_bfloat16 = value.dtype == torch.bfloat16 and not value.requires_grad
        array: HostArray = (value.view(torch.int16) if is_bfloat16 else value).numpy()
        return array.view(BFLOAT16) if is_bfloat16 else array
    return np.from_dlpack(value)


_PROTOCOLS = (
    ("__array__", np.asarray),
    ("__array_interface__", np.asarray),
    ("__dlpack__", _from_dlpack),
)
