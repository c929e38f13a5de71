"""A graph of operations as plain data. Each value is written once, by one operation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from graphconv.graph.operations.operation import Operation
from graphconv.graph.snapshots import Snapshot
from graphconv.graph.tensor import GraphTensor


@dataclass(frozen=True)
class Dataflow:
    inputs: tuple[GraphTensor, ...]
    constants: Mapping[GraphTensor, Snapshot] = field(repr=False)
    operations: tuple[Operation, ...]
    """Each comes after those whose results it reads."""
    outputs: Mapping[str, GraphTensor]
    name: str | None = None
    named: Set[GraphTensor] = field(default=frozenset(), repr=False)
    """The values that the graph's author has seen. The others are steps within operations."""
    aliases: Mapping[str, GraphTensor] = field(default_factory=dict, repr=False)
    """The names that values have in the file that the graph came from."""
    layers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By an operation's name, that of the ONNX node or PyTorch module that it is part of."""

    def with_operations(self, operations: Iterable[Operation]) -> "Dataflow":
        return replace(self, operations=tuple(operations))

    def without_unused(self) -> "Dataflow":
        """Without the operations and constants that no output depends on."""
        needed, kept = set(self.outputs.values()), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        constants = {value: data for value, data in self.constants.items() if value in needed}
        return replace(self, constants=constants, operations=tuple(reversed(kept)))

    @cached_property
    def readers(self) -> defaultdict[GraphTensor, list[Operation | None]]:
        """Each reader once. None stands for the caller, who reads the outputs."""
        readers: defaultdict[GraphTensor, list[Operation | None]] = defaultdict(list)
        for operation in self.operations:
            for value in dict.fromkeys(operation.inputs):
                readers[value].append(operation)
        for value in dict.fromkeys(self.outputs.values()):
            readers[value].append(None)
        return readers

    @cached_property
    def private(self) -> set[GraphTensor]:
        """The values that have exactly one of `readers`. This makes no list for each."""
        counts = Counter(value for operation in self.operations for value in {*operation.inputs})
        counts.update({*self.outputs.values()})
        return {value for value, count in counts.items() if count == 1}

    @cached_property
    def fixed(self) -> set[GraphTensor]:
        """The constants, and what follows from them alone."""
        fixed = set(self.constants)
        for operation in self.operations:
            if operation.is_pure and fixed.issuperset(operation.inputs):
                fixed.update(operation.outputs)
        return fixed
