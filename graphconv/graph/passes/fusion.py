"""Joins cell-by-cell operations to each other, and to the operations on either side."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.map import Map, fits_a_kernel, mapped, number_words
from graphconv.graph.operations.operation import Operation
from graphconv.graph.passes.rewriter import Rewriter
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression, Operand, substitute

_MOST_CHAINED = 32
"""Operations in one kernel. Compile time grows with them, and the gain does not."""


def fold_scales(flow: Dataflow) -> Dataflow:
    """Moves a constant scale and shift of a result that nothing else reads into its weights."""
    rewriter = Rewriter(flow)
    for declared in flow.operations:
        operation = rewriter.translated(declared)
        if isinstance(operation, Map):
            private = (v for v in declared.inputs if v in flow.private)
            operation = _folded(operation, [rewriter.equals.get(v, v) for v in private], rewriter)
        rewriter.equals[declared.outputs[0]] = rewriter.keep(operation)
    return rewriter.finished()


def _folded(operation: Map, private: list[GraphTensor], rewriter: Rewriter) -> Operation:
    varying = [value for value in operation.inputs if value not in rewriter.fixed]
    if len(varying) != 1 or varying[0] not in private or varying[0].shape != operation.result.shape:
        return operation
    writer = rewriter.writer(varying[0])
    affine = writer and writer.takes_epilogue and operation.as_affine(varying[0])
    scaled = writer.scaled(affine, rewriter) if writer and affine else None
    return scaled.absorbing(scaled, operation) if scaled else operation


@dataclass(eq=False)
class _Group:
    """Maps of one shape, of which only the last is read from outside."""

    members: list[Map] = field(default_factory=list)
    """The last first."""
    inputs: set[GraphTensor] = field(default_factory=set)
    words: int = 0
    heads: list[Operation] = field(default_factory=list)
    """Operations that only the group reads, the latest first. It may end one of them."""

    def admits(self, member: Map) -> bool:
        inputs = (self.inputs - {member.result}).union(member.inputs)
        words = self.words + number_words(member.expression)
        if self.members and not (
            len(self.members) < _MOST_CHAINED and fits_a_kernel(len(inputs), words)
        ):
            return False
        self.members.append(member)
        self.inputs, self.words = inputs, words
        return True

    def as_map(self) -> Map:
        root = self.members[0]
        if len(self.members) == 1:
            return root
        inputs: list[GraphTensor] = []
        bodies: dict[GraphTensor, Expression] = {}
        for member in reversed(self.members):
            for value in member.inputs:
                if value not in bodies:
                    bodies[value] = Operand(len(inputs), value.dtype)
                    inputs.append(value)
            operands = {index: bodies[value] for index, value in enumerate(member.inputs)}
            bodies[member.result] = substitute(member.expression, operands)
        whole = mapped(root.name, bodies[root.result], inputs, root.result)
        return whole.absorbing(*reversed(self.members))


def fuse(flow: Dataflow) -> Dataflow:
    """Nothing is computed twice, and nothing constant is moved into what runs on every call."""
    groups = _groups(flow)
    family = Counter(_parentage(op) for op in flow.operations if isinstance(op, Convolve))
    kept: dict[Operation, None] = {}
    for operation in flow.operations:
        if (group := groups.get(operation)) is None:
            kept[operation] = None
        elif operation is group.members[0]:
            fused: Operation = (chain := group.as_map())
            # One that has a sibling had better stay bare, as the two may then share a launch.
            for head in sorted(group.heads, key=lambda head: family[_parentage(head)] > 1):
                if ended := head.followed_by(chain):
                    del kept[head]  # it takes the chain's place, where all its operands are ready
                    fused = ended.absorbing(head, chain)
                    break
            kept[fused] = None
    return _with_prologues(flow.with_operations(kept))


def _parentage(operation: Operation) -> Hashable:
    return type(operation), operation.inputs[:1], operation.result.shape


def _groups(flow: Dataflow) -> dict[Operation | None, _Group]:
    groups: dict[Operation | None, _Group] = {}
    for operation in reversed(flow.operations):
        if not operation.takes_epilogue:
            continue
        result = operation.result
        group, *others = [groups.get(reader) for reader in flow.readers[result]] or [None]
        if group:
            root = group.members[0].result
            is_alike = root.shape == result.shape and (root in flow.fixed) == (result in flow.fixed)
            group = group if is_alike and all(other is group for other in others) else None
        if isinstance(operation, Map):
            if not (group and group.admits(operation)):
                (group := _Group()).admits(operation)
            groups[operation] = group
        elif group:
            group.heads.append(operation)
    return groups


def _with_prologues(flow: Dataflow) -> Dataflow:
    """A map that nothing before it could take may run as its only reader loads."""
    kept: dict[Operation, None] = {}
    private: dict[GraphTensor, Map] = {}
    for operation in flow.operations:
        is_fixed = operation.outputs[0] in flow.fixed
        for chain in [
            private[value] for value in dict.fromkeys(operation.inputs) if value in private
        ]:
            if (chain.result in flow.fixed) == is_fixed and (fused := operation.preceded_by(chain)):
                del kept[chain]
                operation = fused.absorbing(chain, operation)
        kept[operation] = None
        if isinstance(operation, Map) and operation.result in flow.private:
            private[operation.result] = operation
    return flow.with_operations(kept)
