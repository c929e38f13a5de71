"""Joins two convolutions of one image, such as a residual block's first and its shortcut.

It saves a launch, so it is for graphs whose pace the host sets.
"""

import math
from collections.abc import Hashable

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.concat import Concat
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.map import mapped
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.siblings import Siblings
from graphconv.graph.operations.views import reshape, sliced, transpose
from graphconv.graph.passes.blocks import ending_in, layer_of, sizes_of
from graphconv.graph.strides import natural
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression, Number, Operand, apply, substitute
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.gemm.spec import Axis, Phase
from graphconv.problem.options import Shape


def join_siblings(flow: Dataflow, target: Target) -> Dataflow:
    """For a flow whose maps are fused."""
    single: dict[Hashable, Convolve] = {}
    due: dict[Operation, int] = {operation: at for at, operation in enumerate(flow.operations)}
    replacements: dict[Operation, list[Operation]] = {}
    for later in flow.operations:
        if not (isinstance(later, Convolve) and _can_join(later, flow, target)):
            continue
        problem = later.problem
        key = later.inputs[0], later.result.shape, problem.stride, problem.dilation, problem.layout
        earlier = single.setdefault(key, later)
        if earlier is not later and (joined := _joined([earlier, later], target)):
            replacements |= {single.pop(key): [], later: joined}
            due |= dict.fromkeys(joined, due[earlier])
    if not replacements:
        return flow
    operations = [new for old in flow.operations for new in replacements.get(old, [old])]
    # The pair runs in place of the earlier one, so the work on the other's weights moves up too.
    needed: dict[GraphTensor, int] = {}
    for operation in reversed(operations):
        due[operation] = min(due[operation], *(needed.get(v, len(due)) for v in operation.outputs))
        for value in flow.fixed.intersection(operation.inputs):
            needed[value] = min(due[operation], needed.get(value, len(due)))
    return flow.with_operations(sorted(operations, key=due.__getitem__))


def _can_join(convolution: Convolve, flow: Dataflow, target: Target) -> bool:
    """Its neighbours must take x and the result channels-last, and the result as a slice."""
    problem, (x, *constants), y = convolution.problem, convolution.inputs, convolution.result
    return (
        has_tensor_cores(problem.dtype, target)
        and problem.groups == 1
        and problem.layout[0] == problem.layout[2]
        and x.size * y.size > 0
        and not any(count % TENSOR_CORE_CHANNELS for count in sizes_of(convolution)[1][:2])
        and x not in flow.inputs
        and x not in flow.fixed
        and flow.fixed.issuperset(constants)
        and all(isinstance(each, Convolve) and each.inputs[1] is not y for each in flow.readers[y])
        and layer_of(convolution) is not None
    )


def _joined(pair: list[Convolve], target: Target) -> list[Operation] | None:
    """What takes their place, if their filters go together and it pays."""
    first, second = pair = sorted(pair, key=lambda each: each.inputs[1].size)
    (batch, channels, *sizes), (features, _, *taps), (_, _, *positions) = sizes_of(second)
    if list(sizes_of(first)[1][2:]) not in (taps, [1] * len(taps)):
        return None
    x, y, name, problem = second.inputs[0], second.result, second.name, second.problem
    operations: list[Operation] = []

    def add(operation: Operation) -> GraphTensor:
        operations.append(operation)
        return operation.result

    def joined(role: str, pieces: list[GraphTensor], axis: int) -> GraphTensor:
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        whole = GraphTensor(f"{name}.{role}", tuple(shape), y.dtype)
        return add(Concat(whole.name, tuple(pieces), (whole,), axis))

    def filled(value: Expression, shape: Shape, *inputs: GraphTensor) -> GraphTensor:
        return add(mapped(f"{name}.fill", value, inputs, shape))

    cell, last = Operand(0, y.dtype), ending_in(second.channel_axis, y.ndim)
    by_channel = tuple(features if axis == last[-1] else 1 for axis in range(y.ndim))
    filters, biases, marks, phases, activations = [], [], [], [], []
    for index, each in enumerate(pair):
        layer = layer_of(each)
        assert layer
        stored = ending_in(1 if problem.layout[1] == "NCHW" else y.ndim - 1, y.ndim)
        own_taps = sizes_of(each)[1][2:]
        weights = add(transpose(layer.weights, stored))
        filters.append(add(reshape(weights, (features, math.prod(own_taps), channels))))
        bias = [add(reshape(layer.bias, by_channel))] if layer.bias else []
        biases.append(filled(cell if bias else Number(0, y.dtype), (batch, *by_channel[1:]), *bias))
        marks.append(filled(Number(index, y.dtype), (batch, *[1] * (y.ndim - 1))))
        origin = tuple(-before for before, _ in each.problem.padding)
        offsets = index * filters[0].size // features, index * y.size
        phases.append(Phase(tuple(positions), own_taps, origin, *offsets))
        total = apply("add", cell, Operand(1, y.dtype))
        activations.append(substitute(layer.activation, {0: total}))
    # A kernel has one bias and one activation for all phases, so a chain tells the two apart.
    after = apply("where", apply("equal", Operand(2, y.dtype), 0), *activations)
    inputs = x, joined("filters", filters, 1), joined("bias", biases, 0), joined("mark", marks, 0)
    both = Siblings(
        name,
        inputs,
        (GraphTensor(f"{name}.both", (2 * batch, *y.shape[1:]), y.dtype),),
        roles=("x", "filters", "bias", "mark"),
        orders=(last, natural(3), last, last, last),
        axes=tuple(map(Axis, sizes, problem.stride, problem.dilation)),
        phases=(phases[0], phases[1]),
        after=after,
    )
    add(both.absorbing(*pair))
    for index, each in enumerate(pair):
        images = range(index * batch, (index + 1) * batch)
        view = sliced(both.result, [images, *map(range, y.shape[1:])])
        add(view.changed(name=each.name, outputs=each.outputs))
    return operations if both.pays(target) else None
