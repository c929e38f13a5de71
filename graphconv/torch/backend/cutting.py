"""Cuts the graph of all passes into one for each stage, and decides what they hand each other."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.map import Map
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.training import InMemoryOrder, Stored
from graphconv.graph.tensor import GraphTensor
from graphconv.torch.backend.packing import Bundle, bundled, restored
from graphconv.torch.backend.stages import Stage, Transfer


@dataclass(eq=False)
class Handover:
    """A value that stays on the device for a later stage."""

    value: GraphTensor
    stored: Stored = field(default_factory=Stored)

    @property
    def name(self) -> str:
        return f"{self.value.name}.saved"

    def flat(self) -> GraphTensor:
        return GraphTensor(self.name, (self.value.size,), self.value.dtype)


@dataclass(eq=False)
class Piece:
    """One stage's part of the graph."""

    operations: list[Operation] = field(default_factory=list)
    uploads: list[Bundle] = field(default_factory=list)
    downloads: list[Bundle] = field(default_factory=list)
    received: list[Handover] = field(default_factory=list)
    handed: list[Handover] = field(default_factory=list)

    def flow(self, whole: Dataflow, name: str) -> Dataflow:
        """The stages before it must have been planned, which settles how their values lie."""
        inputs, operations = [bundle.flat for bundle in self.uploads], []
        for handover in self.received:
            inputs.append(handover.flat())
            operations += restored(inputs[-1], handover.stored.order, handover.value)
        operations += self.operations
        outputs = {bundle.flat.name: bundle.flat for bundle in self.downloads}
        for bundle in self.downloads:
            # It can leave as soon as it is whole, so that is no later than its last member.
            members = {each.tensor for each in bundle.members}
            ends = (i for i, step in enumerate(operations, 1) if members.intersection(step.outputs))
            end = max(ends, default=0)
            operations[end:end] = bundle.packing()
        for handover in self.handed:
            flat = outputs[handover.name] = handover.flat()
            operations.append(InMemoryOrder(flat.name, (handover.value,), (flat,), handover.stored))
        parts = tuple(inputs), whole.constants, tuple(operations), outputs
        return Dataflow(*parts, name, layers=whole.layers)


def cut(whole: Dataflow, stages: Sequence[Stage], is_shared: bool) -> list[Piece]:
    results = [each.tensor for stage in stages for each in stage.downloads]
    live = replace(whole, outputs=dict(zip(map(str, range(len(results))), results, strict=True)))
    cutter, pieces = _Cutter(whole, live.without_unused(), stages), [Piece() for _ in stages]
    for index, (stage, piece) in enumerate(zip(stages, pieces, strict=True)):
        used = [each for each in stage.uploads if cutter.is_read(each.tensor)]
        piece.uploads = bundled(f"upload{index}", map(cutter.with_step, used), is_shared)
        cutter.add_uploads(piece.uploads, index)
        downloads = sorted(stage.downloads, key=lambda each: cutter.position(each.tensor))
        piece.downloads = bundled(f"download{index}", downloads, is_shared)
    handovers: dict[GraphTensor, Handover] = {}
    for index, piece in reversed(list(enumerate(pieces))):
        roots = [each.tensor for each in stages[index].downloads]
        piece.operations, earlier = cutter.trace(index, roots + [h.value for h in piece.handed])
        for value in earlier:
            if value not in handovers:
                handovers[value] = Handover(value)
                pieces[cutter.stage_of[value]].handed.append(handovers[value])
            piece.received.append(handovers[value])
    return pieces


class _Cutter:
    def __init__(self, whole: Dataflow, live: Dataflow, stages: Sequence[Stage]) -> None:
        self._live, starts = live, [stage.first_operation for stage in stages]
        self._writers = {value: each for each in whole.operations for value in each.outputs}
        self._positions = {v: at for at, each in enumerate(whole.operations) for v in each.outputs}
        self.stage_of = {v: bisect.bisect(starts, at) - 1 for v, at in self._positions.items()}
        self._earliest = 0
        self._downloaded = [{each.tensor for each in stage.downloads} for stage in stages]

    def is_read(self, value: GraphTensor) -> bool:
        return bool(self._live.readers.get(value))

    def position(self, value: GraphTensor) -> int:
        return self._positions.get(value, -1)

    def with_step(self, upload: Transfer) -> Transfer:
        """A counter, which each batch norm has, takes its step with all others of its bundle."""
        value, (reader, *others) = upload.tensor, self._live.readers[upload.tensor]
        if others or value.shape or not isinstance(reader, Map) or reader.inputs != (value,):
            return upload
        if self._live.readers[reader.result] != [None] or reader.result.shape:
            return upload
        return upload._replace(tensor=reader.result, step=reader.expression)

    def add_uploads(self, bundles: Sequence[Bundle], stage: int) -> None:
        """Their tensors become views, so a later stage that reads any is handed the bundle."""
        for bundle in bundles:
            self.stage_of[bundle.flat] = stage
            views = bundle.unpacking()
            self._earliest -= len(views)
            for position, view in enumerate(views, self._earliest):
                self._writers[view.result], self._positions[view.result] = view, position

    def trace(
        self, stage: int, roots: list[GraphTensor]
    ) -> tuple[list[Operation], list[GraphTensor]]:
        """The operations that `stage` runs for `roots`, and the earlier values that it reads."""
        seen, pending = set(roots), list(dict.fromkeys(roots))
        computed, earlier = [], []
        while pending:
            writer = self._writers.get(value := pending.pop())
            is_own = self.stage_of.get(value, stage) == stage
            if writer and (is_own or self._is_cheaper_again(writer)):
                computed.append(value)
                pending += (each for each in dict.fromkeys(writer.inputs) if each not in seen)
                seen.update(writer.inputs)
            elif not is_own:
                earlier.append(value)
        return self._in_order(stage, computed), earlier

    def _in_order(self, stage: int, values: list[GraphTensor]) -> list[Operation]:
        """As traced, but what is unpacked or computed again comes just before its first reader."""
        values, due = sorted(values, key=self.position), dict[GraphTensor, float]()
        for value in reversed(values):
            if self.stage_of.get(value) == stage and self.position(value) >= 0:
                due[value] = self.position(value)
            moment = due.setdefault(value, math.inf)
            for read in self._writers[value].inputs:
                due[read] = min(due.get(read, math.inf), moment)
        return list(dict.fromkeys(self._writers[v] for v in sorted(values, key=due.__getitem__)))

    def _is_cheaper_again(self, writer: Operation) -> bool:
        """True of views, of constants, and of a map that its own stage would never store."""
        value = writer.outputs[0]
        if writer.is_alias or value in self._live.fixed:
            return True
        if not isinstance(writer, Map) or sum(v.size == value.size for v in writer.inputs) > 1:
            return False
        stage = self.stage_of[value]
        return value not in self._downloaded[stage] and all(
            isinstance(reader, Map) and reader.result.shape == value.shape
            for reader in self._live.readers[value]
            if reader and self.stage_of[reader.outputs[0]] == stage
        )
