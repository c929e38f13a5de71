"""PyTorch's convolutions, with autograd, on graphconv's kernels."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "graphconv.torch needs PyTorch, which is not installed; run: pip install torch",
        name="torch",
    )

from graphconv.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from graphconv.torch.modules import convert

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
]
