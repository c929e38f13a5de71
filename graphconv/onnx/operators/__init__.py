"""ONNX's operators, each as a few of the Graph's operations."""

from graphconv.onnx.operators import maps, pools, products, reductions, resizing, shapes
from graphconv.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS", "maps", "pools", "products", "reductions", "resizing", "shapes"]
