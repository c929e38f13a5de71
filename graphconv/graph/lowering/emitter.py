"""Gives each value its memory, and collects the operations' nodes in one task graph."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphconv.errors import Error, ProblemError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.lowering.choices import Choices
from graphconv.graph.lowering.layers import Layers
from graphconv.graph.lowering.templates import Templates
from graphconv.graph.operations.operation import Arrangement, Computation, Operation, Site
from graphconv.graph.strides import (
    Order,
    agree,
    follows,
    is_whole,
    natural,
    order_of,
    permuted,
    strides_in,
)
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided, dense
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import Access, Role, TaskGraph
from graphconv.scheduler.threads.fairness import give_way

MAX_NODES = 250_000
_WIDEST_CELL = np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class _Copy(Computation):
    kind: str

    @property
    def label(self) -> str:
        return self.kind

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        shape, views = self.result.shape, [*inputs, *outputs]
        if (words := self.result.dtype.itemsize // _WIDEST_CELL.itemsize) > 1:
            shape, views = (*shape, words), [_in_words(view, words) for view in views]
        emit_copy(tasks, "", shape, views[0], views[1], site.target, kind=self.kind)


def _in_words(view: Strided, words: int) -> Strided:
    tensor = replace(view.tensor, shape=(*view.tensor.shape, words), dtype=_WIDEST_CELL)
    return Strided(tensor, (*(stride * words for stride in view.strides), 1), view.offset * words)


class Emitter:
    """With `joins_early`, pieces are written straight into their concatenations.

    With `hoists`, nodes that read only constants will be run once, and not on every call.
    """

    def __init__(
        self,
        flow: Dataflow,
        arrangements: Sequence[Arrangement],
        choices: Choices,
        *,
        joins_early: bool,
        hoists: bool,
    ) -> None:
        self._flow, self._choices, self.joins_early = flow, choices, joins_early
        self._arrangements = {each.operation: each for each in arrangements}
        self._constant = flow.fixed if hoists else set()
        self.tasks = TaskGraph()
        self.views: dict[GraphTensor, Strided] = {}
        """Of the values so far."""
        self.offers: dict[GraphTensor, Strided] = {}
        """Where a value will be needed anyway: in an output, or in a concatenation."""
        self.scratch: set[str] = set()
        """The temporaries that are an operation's own."""
        self.impure: set[str] = set()
        """The nodes that must run on every call."""
        self.sources: dict[str, int] = {}
        """The number of each constant's snapshot."""
        self._destinations: dict[GraphTensor, Strided] = {}
        self._copies: dict[GraphTensor, dict[Order, Strided]] = defaultdict(dict)
        self._templates = Templates()
        self._repeats: Counter[str] = Counter()
        self._layers = Layers(flow.layers, choices)
        self._owner: Operation | None = None
        """The one being emitted."""
        self._limit: int | None = None

    def emit(self, limits: Sequence[int | None]) -> None:
        """`limits` bounds each operation's own temporaries."""
        flow, tasks = self._flow, self.tasks
        for value in flow.inputs:
            self.views[value] = dense(
                tasks.tensor(value.name, value.shape, value.dtype, Role.INPUT)
            )
        outputs = [
            (value, dense(tasks.tensor(name, value.shape, value.dtype, Role.OUTPUT)))
            for name, value in flow.outputs.items()
        ]
        for value, snapshot in flow.constants.items():
            name = self._unique(value.name, tasks.tensors)
            tensor = tasks.tensor(name, value.shape, value.dtype, Role.CONSTANT, snapshot.data)
            self.views[value], self.sources[name] = dense(tensor), snapshot.number
        self._offer(outputs)
        for operation in reversed(self._arrangements):
            self._offer(operation.places(self))
        for operation, limit in zip(self._arrangements, limits, strict=True):
            give_way()
            self._owner, self._limit = operation, limit
            operation.emit(self)
            if not all(value in self.views for value in operation.outputs):
                raise Error(f"{operation.name!r} gave no result, which is a bug in graphconv")
        self._owner = None
        for value, place in outputs:
            self.store(f"{place.tensor.name}.copy", value, place)

    def compute(self, operation: Computation) -> None:
        """Add its nodes, after a copy of each input that does not lie as it has asked."""
        outputs = [self.destination(operation, index) for index in range(len(operation.outputs))]
        self.views.update(zip(operation.outputs, outputs, strict=True))
        if not any(value.size for value in operation.outputs):
            return
        inputs, orders = [], self._arrangements[operation].inputs
        for index, (value, order) in enumerate(zip(operation.inputs, orders, strict=True)):
            view = self.views[value]
            if order is not None and not self._suits(operation, index, value, view, order):
                view = self.copied(value, order)
            inputs.append(view)
        self._instantiate(operation, inputs, outputs)

    def destination(self, operation: Operation, index: int) -> Strided:
        """Where to write an output: in the place that is offered if that suits, or a temporary."""
        value, strides = operation.outputs[index], self._arrangements[operation].outputs[index]
        if value not in self._destinations:
            order, view = order_of(strides), self.offers.get(value)
            if not view or not self._suits(
                operation, len(operation.inputs) + index, value, view, order
            ):
                view = self._temporary(value, order)
            self._destinations[value] = view
        return self._destinations[value]

    def copied(self, value: GraphTensor, order: Order) -> Strided:
        """A copy in `order` and with no gaps, which all who ask for that share."""
        copies = self._copies[value]
        if order not in copies:
            place = self.offers.get(value)
            if not place or not is_whole(place, value.shape, order):
                place = self._temporary(value, order)
            self.store(f"{value.name}.{_suffix(order) or 'copy'}", value, place)
            copies[order] = place
        return copies[order]

    def store(self, name: str, value: GraphTensor, place: Strided, kind: str | None = None) -> None:
        """Copy `value` to `place`, unless it is there."""
        view, shape = self.views[value], value.shape
        for known in (view, *self._copies.get(value, {}).values()):
            is_there = known.tensor is place.tensor and known.offset == place.offset
            if is_there and agree(shape, known.strides, place.strides):
                return
        if value.size:
            kind = kind or (
                "copy" if follows(shape, view.strides, order_of(place.strides)) else "transpose"
            )
            self._instantiate(_Copy(name, (value,), (value,), kind), [view], [place])

    def _offer(self, places: Iterable[tuple[GraphTensor, Strided]]) -> None:
        for value, place in places:
            if value not in self._constant:
                self.offers.setdefault(value, place)

    @staticmethod
    def _suits(
        operation: Operation, index: int, value: GraphTensor, view: Strided, order: Order
    ) -> bool:
        return (
            is_whole(view, value.shape, order)
            or not value.size
            or (follows(value.shape, view.strides, order) and operation.takes_gaps(index, view))
        )

    def _temporary(self, value: GraphTensor, order: Order) -> Strided:
        shape, name = value.shape, value.name
        if not agree(
            shape, strides := strides_in(shape, order), strides_in(shape, natural(value.ndim))
        ):
            shape, name = permuted(shape, order), f"{name}.{_suffix(order)}"
        tensor = self.tasks.temporary(self._unique(name, self.tasks.tensors), shape, value.dtype)
        return Strided(tensor, strides)

    def _instantiate(
        self, operation: Computation, inputs: list[Strided], outputs: list[Strided]
    ) -> None:
        tasks, prefix, views = self.tasks, operation.prefix, inputs + outputs
        constant = tuple(value in self._constant for value in operation.inputs)
        site = Site(self._choices.target, self._choices, self._limit, constant)
        template = self._templates.get(operation, views, site)
        bound = dict(zip(template.tensors, views, strict=False))
        for name, own in list(template.tensors.items())[len(views) :]:
            unique = self._unique(prefix + name, tasks.tensors)
            bound[name] = Strided(
                tasks.tensor(unique, own.shape, own.dtype, own.role, own.data), ()
            )
            self.scratch.add(unique)
        owner = self._owner or operation
        layer = self._layers.of(owner, operation, self._limit, owner.outputs[0] in self._constant)
        for node in template.nodes.values():
            name = self._unique(prefix + node.name, tasks.nodes)
            arguments = tuple(
                _rebound(a, bound) if isinstance(a, Access) else a for a in node.arguments
            )
            tasks.add(replace(node, name=name, arguments=arguments, layer=layer))
            if not operation.is_pure:
                self.impure.add(name)
        if len(tasks.nodes) > MAX_NODES:
            raise ProblemError(
                f"the graph takes more kernel launches than the limit of {MAX_NODES}; "
                "plan it in parts"
            )

    def _unique(self, name: str, taken: Container[str]) -> str:
        unique = name
        while unique in taken:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name]}"
        return unique


def _rebound(access: Access, bound: Mapping[str, Strided]) -> Access:
    view = bound[access.tensor.name]
    return Access(view.tensor, access.reads, access.writes, view.part + access.part)


def _suffix(order: Order) -> str:
    if order == natural(len(order)):
        return ""
    return "nhwc" if order == (0, *range(2, len(order)), 1) else "transposed"
