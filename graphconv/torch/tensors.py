"""Views of tensors as arrays, and back. Nothing here copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphconv.kernels.common.dtypes import BFLOAT16
from graphconv.problem.options import LayoutName

_TYPE_NAMES = "float16 float32 float64 bool uint8 int8 int16 int32 int64"
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _TYPE_NAMES.split()}
NUMPY_TYPES[torch.bfloat16] = BFLOAT16
TORCH_TYPES = {ours: theirs for theirs, ours in NUMPY_TYPES.items()}


def is_channels_last(tensor: Tensor) -> bool:
    """As PyTorch reads strides: channels, cells and images must each step over the one before."""
    shape, strides = tensor.shape, tensor.stride()
    if not strides[1] or 0 in shape:
        return False
    span = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < span:
            return False
        span = strides[axis] * shape[axis]
    # An image of one element with equal strides fits both formats, and counts as contiguous.
    return strides[1] < span <= strides[0]


def layout_of(tensor: Tensor, preferred: LayoutName) -> LayoutName:
    """The layout that reads `tensor` in place; `preferred` if both do, or neither."""
    first, last = (_is_dense(tensor, layout) for layout in ("NCHW", "NHWC"))
    return preferred if first == last else "NCHW" if first else "NHWC"


def as_array(tensor: Tensor, layout: str = "NCHW") -> NDArray[Any]:
    """By DLPack: `Tensor.numpy` would bar the storage from being resized, which sharding needs."""
    tensor = tensor.detach().resolve_neg()
    if layout == "NHWC":
        tensor = tensor.movedim(1, -1)
    if tensor.dtype == torch.bfloat16:  # which NumPy itself lacks
        return np.from_dlpack(tensor.view(torch.int16)).view(BFLOAT16)
    return np.from_dlpack(tensor)


def as_tensor(array: NDArray[Any], layout: str = "NCHW", like: Tensor | None = None) -> Tensor:
    """Of a C-contiguous array, with the strides of `strides_for`."""
    tensor = tensor_of(np.moveaxis(array, -1, 1) if layout == "NHWC" else array)
    tensor = tensor.as_strided(tensor.shape, strides_for(tensor.shape, layout, like))
    return tensor.detach()  # autograd forbids changing a function's result in place if it is a view


def tensor_of(array: NDArray[Any]) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def strides_for(shape: Sequence[int], layout: str, like: Tensor | None = None) -> Sequence[int]:
    """A gradient takes the strides of the tensor it is `like`, as DistributedDataParallel wants."""
    if like is not None and _is_dense(like, layout):
        return like.stride()
    rank = len(shape)
    strides, span = [0] * rank, 1
    for axis in (1, *range(rank - 1, 1, -1), 0) if layout == "NHWC" else reversed(range(rank)):
        strides[axis], span = span, span * torch.sym_max(shape[axis], 1)  # type: ignore[no-untyped-call]
    return strides


def _is_dense(tensor: Tensor, layout: str) -> bool:
    return (tensor.movedim(1, -1) if layout == "NHWC" else tensor).is_contiguous()
