"""Turns a path or bytes into a ModelProto, and its tensors into arrays."""

import copy
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError
from onnx.external_data_helper import uses_external_data

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.onnx.network import Array
from graphconv.scheduler.plan.tasks import DType

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in KERNEL_NAMES
}
"""By ONNX's number."""

_LARGEST_MESSAGE = 2**31 - 1
_LFS_POINTER = b"version https://git-lfs"


def type_name(number: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(number).lower() if number in names.values() else f"type {number}"


def parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its file if it has one. External weights are not read yet."""
    path, title = None, "the model"
    if isinstance(source, str | os.PathLike):
        path, title = Path(source), repr(os.fspath(source))
        if path.stat().st_size > _LARGEST_MESSAGE:
            raise ProblemError(f"{title} is not an ONNX model: none can be larger than 2 GiB")
        source = path.read_bytes()
    if isinstance(source, onnx.ModelProto):
        model, advice = source, ""
    elif isinstance(source, bytes | bytearray | memoryview):
        data, model = bytes(source), onnx.ModelProto()
        advice = "; it is a Git LFS pointer, so run git lfs pull" * data.startswith(_LFS_POINTER)
        try:
            model.ParseFromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise ProblemError(f"{title} is not an ONNX model, or is truncated{advice}") from None
    else:
        raise ProblemError(
            f"the model is a {type(source).__name__}; pass a path, bytes or an onnx.ModelProto"
        )
    if not model.graph.output or not model.opset_import:
        lacking = "opset" if model.graph.output else "graph with outputs"
        raise ProblemError(f"{title} is not an ONNX model, or is truncated: it has no {lacking}")
    return model, path


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, path: Path | None) -> Array:
    """The onnx package keeps the reading of external weights inside the model's folder."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, path)
    title, folder = f"tensor {tensor.name!r}", ""
    try:
        if uses_external_data(tensor):
            file = next((e.value for e in tensor.external_data if e.key == "location"), "")
            title += f", from the external file {file!r},"
            if path is None:
                raise ValueError("the model's folder is not known; pass the model's path")
            tensor, folder = _without_links(tensor, path)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {tuple(tensor.dims)}")
        return onnx.numpy_helper.to_array(tensor, folder)
    except (ValidationError, ValueError, TypeError, OSError) as error:
        raise ProblemError(f"{title} cannot be read: {error}") from None


def _without_links(tensor: onnx.TensorProto, path: Path) -> tuple[onnx.TensorProto, str]:
    """The tensor with its file's real name, and the folder which that is relative to.

    In a model hub's cache, the model and its weights are both links into one other folder.
    """
    direct, folder = copy.copy(tensor), path.absolute().parent
    entry = next((e for e in direct.external_data if e.key == "location"), None)
    if entry and not os.path.isabs(entry.value) and ".." not in Path(entry.value).parts:
        file = Path(os.path.realpath(folder / entry.value))
        for home in (folder.resolve(), path.resolve().parent):
            if file.is_relative_to(home) and file.is_file():
                entry.value = file.relative_to(home).as_posix()
                return direct, str(home)
    return tensor, str(folder)


def _dense(tensor: onnx.SparseTensorProto, path: Path | None) -> Array:
    values, indices = array_of(tensor.values, path), array_of(tensor.indices, path)
    try:
        cells = np.zeros(tuple(tensor.dims), values.dtype)
        (cells.reshape(-1) if indices.ndim == 1 else cells)[*np.atleast_2d(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ProblemError(f"tensor {tensor.values.name!r} cannot be read: {error}") from None
    return cells
