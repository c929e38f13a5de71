"""What every operation provides. docs/adding-an-operation.md walks through it.

The defaults are the safe ones: an operation neither simplifies nor fuses, and its operands and
results are whole C-contiguous tensors, whatever layout its neighbours prefer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from graphconv.graph.strides import Order, Strides, natural, order_of, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.lowering.choices import Choices
    from graphconv.graph.lowering.emitter import Emitter
    from graphconv.graph.operations.map import Affine, Map
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter


class Arrangement(NamedTuple):
    """How an operation's values are to lie in memory."""

    operation: Operation
    """The operation itself, or one that has noted what was decided."""
    inputs: tuple[Order | None, ...]
    """None for any strides. An input that lies otherwise is copied first."""
    outputs: tuple[Strides, ...]


class Site(NamedTuple):
    """What a computation's nodes may depend on, besides its own fields and its views."""

    target: Target
    choices: Choices
    workspace_limit: int | None
    """A wish for its own temporaries. If it cannot be met, the fewest bytes will do."""
    constant: tuple[bool, ...]
    """For each input, whether nodes that read nothing else will run only once."""

    def has_room(self, add_nodes: Callable[[TaskGraph], None]) -> bool:
        """Whether the temporaries that `add_nodes` would make are within the limit."""
        if self.workspace_limit is None:
            return True
        add_nodes(trial := TaskGraph())
        alignment = self.target.device.alignment
        return sum(t.nbytes + alignment for t in trial.tensors.values()) <= self.workspace_limit


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    """Any further fields are hashable, and hold no tensors."""

    name: str
    inputs: tuple[GraphTensor, ...]
    outputs: tuple[GraphTensor, ...]
    fused: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of the operations that passes have merged into it."""

    is_pure: ClassVar[bool] = True
    """Whether equal operations may share a result, and constants be worked on beforehand."""
    is_alias: ClassVar[bool] = False
    """Whether its result is usually some cells of its input, with no memory of its own."""
    takes_epilogue: ClassVar[bool] = False
    """Whether `followed_by` may succeed."""

    @property
    def result(self) -> GraphTensor:
        """Of an operation with one output."""
        (result,) = self.outputs
        return result

    @property
    def form(self) -> Hashable:
        """Equal for operations that differ only in their names, and in which values they touch."""
        kinds = [(value.shape, value.dtype) for value in self.inputs + self.outputs]
        return type(self), *kinds, *map(vars(self).__getitem__, _settings(type(self)))

    def changed(self, **changes: object) -> Self:
        """As `dataclasses.replace`, which takes several times as long."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def absorbing(self, *parts: Operation) -> Self:
        """With a note that it does the work of `parts`, which may include its former self."""
        names = (name for part in parts for name in (*part.fused, part.name))
        return self.changed(fused=tuple(dict.fromkeys(names)))

    @abstractmethod
    def emit(self, emitter: Emitter) -> None:
        """Give each output its cells, by nodes or as an alias."""

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        """A cheaper value that equals the result, made through `rewriter`."""
        return None

    def evaluated(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
        """The result from NumPy, by which the planner judges constants before it folds them."""
        return None

    def scaled(self, affine: Affine, rewriter: Rewriter) -> Operation | None:
        """An operation that computes `affine` of the result at no further cost in a run."""
        return None

    def followed_by(self, chain: Map) -> Operation | None:
        """One operation for both, where only `chain` reads the result, and has its shape."""
        return None

    def preceded_by(self, chain: Map) -> Operation | None:
        """One operation for both, where only this one reads the result of `chain`."""
        return None

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        """The strides that each input should have, or None where it has no need.

        `wanted` is what the readers of its result wish.
        """
        return [strides_in(value.shape, natural(value.ndim)) for value in self.inputs]

    def arranged(self, layouts: Layouts) -> Arrangement:
        """Called in order, so that `layouts` knows how the inputs lie."""
        outputs = tuple(strides_in(value.shape, natural(value.ndim)) for value in self.outputs)
        return Arrangement(self, tuple(natural(value.ndim) for value in self.inputs), outputs)

    def takes_gaps(self, index: int, view: Strided) -> bool:
        """Whether `(inputs + outputs)[index]` may be `view`: in the right order, but a slice."""
        return False

    def places(self, emitter: Emitter) -> Iterable[tuple[GraphTensor, Strided]]:
        """Inputs that need no copy if they are written straight into these places."""
        return ()

    def summary(self) -> tuple[str, str]:
        """What it does and on what shapes, in a few words each, for dumps and profiles."""
        largest = max(self.inputs or self.outputs, key=lambda value: value.size)
        shapes = dict.fromkeys((largest.shape, self.outputs[0].shape))
        return self.label, " -> ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    @property
    def flops(self) -> int:
        """Twice the multiply-adds of its convolutions and products."""
        return 0

    @property
    def moved_bytes(self) -> int:
        """The least that it reads and writes."""
        return sum(value.nbytes for value in (*dict.fromkeys(self.inputs), *self.outputs))


@cache
def _settings(kind: type[Operation]) -> list[str]:
    return [each.name for each in fields(kind)[len(fields(Operation)) :]]


class Computation(Operation):
    """An operation that launches kernels."""

    is_tuned: ClassVar[bool] = False
    """Whether its nodes depend on `site.choices`, and so on tuning records."""

    @abstractmethod
    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        """Write every cell of `outputs`, not all of which are empty.

        The nodes and temporaries are made once for each `form`, and copied with `prefix` before
        their names. So an only node is named "".
        """

    @property
    def prefix(self) -> str:
        return self.name

    def emit(self, emitter: Emitter) -> None:
        emitter.compute(self)


class StridedComputation(Computation):
    """Its kernels take any strides, and do best when the result lies like the largest input."""

    writes_any_order: ClassVar[bool] = False
    """Whether it had better transpose as it goes than leave its readers a copy to make."""

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        return [None] * len(self.inputs)

    def arranged(self, layouts: Layouts) -> Arrangement:
        result = self.result
        model = layouts.leader(value for value in self.inputs if value.ndim == result.ndim)
        wanted = layouts.wanted.get(result) if self.writes_any_order else None
        strides = wanted or (model and layouts.strides[model])
        order = order_of(strides) if strides else natural(result.ndim)
        return Arrangement(self, (None,) * len(self.inputs), (strides_in(result.shape, order),))

    def takes_gaps(self, index: int, view: Strided) -> bool:
        return True
