"""ONNX models, on graphconv's kernels."""

from importlib.util import find_spec as _find_spec

if _find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "graphconv.onnx needs the onnx package, which is not installed; run: pip install onnx",
        name="onnx",
    )

from graphconv.onnx.backend import Backend
from graphconv.onnx.model import OnnxModel, load
from graphconv.onnx.network import Declared

__all__ = ["Backend", "Declared", "OnnxModel", "load"]
