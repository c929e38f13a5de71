"""What operators are written against: a Graph's methods, over its tensors and arrays alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphconv.api.graphs.graph import Graph
from graphconv.errors import ProblemError
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import FLOAT16, FLOAT32
from graphconv.kernels.common.expression import OPERATIONS
from graphconv.onnx.folding import MOST_CELLS, folded
from graphconv.onnx.network import Array, Node
from graphconv.onnx.precision import VIEWS, Precision, distinct_cells
from graphconv.scheduler.plan.tasks import DType

Value: TypeAlias = GraphTensor | Array
"""An array is known while planning."""


class IndexCheck(NamedTuple):
    """Of indices that only a call brings."""

    node: str
    length: int
    farthest: GraphTensor
    """The largest of each index i and of -1 - i, as one int64. It must be below `length`."""


class Builder:
    """`b.name(...)` is the Graph's method or map of that name. It folds what is small and known.

    `float_type` stands in for float32 on the device, and operands may mix the two.
    """

    node: Node
    """The one being translated."""

    def __init__(
        self, graph: Graph, float_type: DType, constants: Mapping[str, Array], taken: Iterable[str]
    ) -> None:
        self.graph, self.precision = graph, Precision(float_type)
        self.index_checks: list[IndexCheck] = []
        self._names = dict.fromkeys(taken, 0)
        self._labels = {id(array): name for name, array in constants.items()}
        self._tensors: dict[tuple[int, DType], tuple[Value, GraphTensor]] = {}
        """Each entry holds its value, so that no other gets its id."""

    def __getattr__(self, method: str) -> Callable[..., Value]:
        return lambda *arguments, **options: self._call(method, arguments, options)

    def cast(self, x: Value, dtype: Any) -> Value:
        if self.precision.is_float32(dtype):
            if self.precision.is_float32(x.dtype):
                return x
            dtype = FLOAT32 if self.precision.is_constant(x) else self.precision.float_type
        return x if x.dtype == dtype else self._call("cast", (x, np.dtype(dtype)), {})

    def widened(self, x: Value) -> Value:
        """For steps that would overflow a file's own float16. Cast their result back."""
        is_own = x.dtype == FLOAT16 != self.precision.float_type
        return self._call("cast", (x, FLOAT32), {}) if is_own else x

    def known(self, value: Any, role: str) -> Array:
        if isinstance(value, GraphTensor):
            raise ProblemError(
                f"{role} must be known while planning, but the device computes it; it may depend "
                f"only on shapes and on simple arithmetic with up to {MOST_CELLS} cells"
            )
        if np.size(value) > MOST_CELLS:
            raise ProblemError(f"{role} has {np.size(value)} cells, and the limit is {MOST_CELLS}")
        return np.asarray(value)

    def integers(self, value: Any, role: str) -> list[int]:
        """Of an attribute or an input. None gives none."""
        return [] if value is None else [int(n) for n in self.known(value, role).ravel().tolist()]

    def checked_indices(self, indices: Value, length: int) -> Value:
        """A kernel cannot raise, so the call does when it sees what this adds to the outputs."""
        if isinstance(indices, GraphTensor) and indices.size:
            wide = self.cast(indices, np.int64)
            farthest = self.reshape(self.max(self.maximum(wide, self.subtract(-1, wide))), (1,))
            self.index_checks.append(IndexCheck(self.node.name, length, self.tensor(farthest)))
        elif isinstance(indices, np.ndarray) and indices.size:
            check_index(max(int(indices.max()), -1 - int(indices.min())), length)
        return indices

    def tensor(self, value: Value, float_type: DType | None = None) -> GraphTensor:
        """In `float_type`, if it is float32 or stands for that."""
        is_chosen = float_type is not None and self.precision.is_float32(value.dtype)
        dtype = np.dtype(float_type if is_chosen else value.dtype)
        if (key := (id(value), dtype)) not in self._tensors:
            if isinstance(value, np.ndarray):
                made = self._constant(value, dtype)
            elif value.dtype != dtype:
                made = self.graph.cast(value, dtype, name=self.fresh_name(f"{self.node.name}.cast"))
            else:
                return value
            self._tensors[key] = value, made
        return self._tensors[key][1]

    def _constant(self, array: Array, dtype: DType) -> GraphTensor:
        name = self._labels.get(id(array)) or f"{self.node.name}.constant"
        with np.errstate(over="ignore"):
            cells = distinct_cells(array).astype(dtype, copy=False)
        made = self.graph.constant(cells, name=self.fresh_name(name))
        if made.shape == array.shape:
            return made
        return self.graph.broadcast_to(made, array.shape, name=self.fresh_name(name))

    def fresh_name(self, *choices: str) -> str:
        name = next((choice for choice in choices if choice not in self._names), None)
        while name is None or name in self._names:
            self._names[choices[-1]] += 1
            name = f"{choices[-1]}#{self._names[choices[-1]]}"
        self._names[name] = 0
        return name

    def _call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Value:
        pieces = arguments[0] if method == "concat" else arguments
        if not any(isinstance(piece, GraphTensor) for piece in pieces):
            arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
            if (result := folded(method, arrays, arguments, options)) is not None:
                return result
        types = self.precision.operand_types(method, pieces)
        lifted: list[Any] = [
            self.tensor(piece, None if method == "cast" else dtype)
            if isinstance(piece, GraphTensor | np.ndarray)
            else piece
            for piece, dtype in zip(pieces, types, strict=True)
        ]
        lifted = [lifted, *arguments[1:]] if method == "concat" else lifted
        step = f"{self.node.name}.{method}"
        name = self.fresh_name(step if method in VIEWS else self.node.name, step)
        if method in OPERATIONS:
            made = self.graph.map(method, *lifted, name=name)
        else:
            made = getattr(self.graph, method)(*lifted, **options, name=name)
        self.precision.note(made, pieces)
        return made


def check_index(farthest: int, length: int) -> None:
    if farthest >= length:
        raise ProblemError(
            f"an index is out of range: {farthest} or {-1 - farthest}, for an axis of {length}"
        )
