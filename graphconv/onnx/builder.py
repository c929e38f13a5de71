"""What operators are written against: a Graph's methods, over its tensors and arrays alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from graphconv.api.graphs.graph import Graph
from graphconv.errors import ProblemError
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.expression import OPERATIONS
from graphconv.onnx.folding import MOST_CELLS, folded
from graphconv.onnx.network import Array, Node
from graphconv.scheduler.plan.tasks import DType

Value: TypeAlias = GraphTensor | Array
"""An array is known while planning."""

_VIEWS = ("reshape", "transpose", "broadcast_to", "slice")
_WIDE_PARAMETERS = ("batch_norm", "layer_norm", "group_norm", "rms_norm")
"""After x, these take float32 whatever x is."""


class IndexCheck(NamedTuple):
    """Of indices that only a call brings."""

    node: str
    length: int
    farthest: GraphTensor
    """The largest of each index i and of -1 - i, as one int64. It must be below `length`."""


class Builder:
    """`b.name(...)` is the Graph's method or map of that name. It folds what is small and known.

    `float_type` stands in for float32 on the device.
    """

    node: Node
    """The one being translated."""

    def __init__(
        self, graph: Graph, float_type: DType, constants: Mapping[str, Array], taken: Iterable[str]
    ) -> None:
        self.graph, self._float_type = graph, float_type
        self.index_checks: list[IndexCheck] = []
        self._names = dict.fromkeys(taken, 0)
        self._labels = {id(array): name for name, array in constants.items()}
        self._tensors: dict[tuple[int, bool], tuple[Array, GraphTensor]] = {}
        """Each entry holds its array, so that no other gets its id."""

    def __getattr__(self, method: str) -> Callable[..., Value]:
        return lambda *arguments, **options: self._call(method, arguments, options)

    def cast(self, x: Value, dtype: Any) -> Value:
        if isinstance(x, np.ndarray) and x.size <= MOST_CELLS:
            wanted = FLOAT32 if dtype == self._float_type else dtype
        else:
            x, wanted = self.tensor(x), self._float_type if dtype == FLOAT32 else dtype
        return x if x.dtype == wanted else self._call("cast", (x, np.dtype(wanted)), {})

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

    def tensor(self, value: Value, *, narrows: bool = True) -> GraphTensor:
        if isinstance(value, GraphTensor):
            return value
        if (key := (id(value), narrows)) not in self._tensors:
            name = self._labels.get(id(value)) or f"{self.node.name}.constant"
            cells = np.asarray(value[*(slice(None if step else 1) for step in value.strides)])
            cells = self.narrowed(cells) if narrows else cells
            made = self.graph.constant(cells, name=self.fresh_name(name))
            if made.shape != value.shape:
                made = self.graph.broadcast_to(made, value.shape, name=self.fresh_name(name))
            self._tensors[key] = value, made
        return self._tensors[key][1]

    def narrowed(self, array: Array) -> Array:
        """What is finite stays so, such as a mask's -3e38, and a lone epsilon stays above zero."""
        if array.dtype != FLOAT32 or self._float_type == FLOAT32 or not array.size:
            return array
        limits = ml_dtypes.finfo(self._float_type)  # type: ignore[no-untyped-call]
        most, least = np.float32(limits.max), np.float32(limits.smallest_subnormal)
        if array.size == 1 or not -most <= array.min() <= array.max() <= most:
            inside = np.sign(array) * np.clip(np.abs(array), least * (array.size == 1), most)
            array = np.where(np.isfinite(array), inside, array)
        return array.astype(self._float_type)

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
        lifted = [
            self.tensor(v, narrows=not (i and method in _WIDE_PARAMETERS))
            if isinstance(v, np.ndarray)
            else v
            for i, v in enumerate(pieces)
        ]
        lifted = [lifted, *arguments[1:]] if method == "concat" else lifted
        step = f"{self.node.name}.{method}"
        name = self.fresh_name(step if method in _VIEWS else self.node.name, step)
        if method in OPERATIONS:
            return self.graph.map(method, *lifted, name=name)
        made: GraphTensor = getattr(self.graph, method)(*lifted, **options, name=name)
        return made


def check_index(farthest: int, length: int) -> None:
    if farthest >= length:
        raise ProblemError(
            f"an index is out of range: {farthest} or {-1 - farthest}, for an axis of {length}"
        )
