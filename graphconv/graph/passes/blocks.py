"""Replaces runs of layers that networks often have by a kernel of their own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.blocks import Block, ExpandAndFilter, SqueezeAndExcite
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.map import Map, renumbered
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.product import Product
from graphconv.graph.operations.reductions import Reduce
from graphconv.graph.operations.views import Reshape
from graphconv.graph.strides import Order, natural, with_rank
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression, Operand, apply, substitute
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.fused.expansion import Expansion
from graphconv.kernels.fused.gate import Gate
from graphconv.problem.options import Shape, channels_first

_Inputs: TypeAlias = Mapping[str, tuple[GraphTensor | None, Order]]
_Found: TypeAlias = tuple[Block, Sequence[Operation]]
"""With the operations that it stands for. The last of them gives its result."""


class _Layer(NamedTuple):
    """A product that ends in a bias and an activation at most."""

    weights: GraphTensor
    order: Order
    """Of the weights, with the features last."""
    bias: GraphTensor | None
    activation: Expression


def join_blocks(flow: Dataflow, target: Target) -> Dataflow:
    """For a flow whose maps are fused."""
    return _replaced(_replaced(flow, target, _excitation_after), target, _expansion_from)


def _replaced(
    flow: Dataflow, target: Target, find: Callable[[Convolve, Dataflow, Target], _Found | None]
) -> Dataflow:
    blocks: dict[Operation, Operation] = {}
    for operation in flow.operations:
        if isinstance(operation, Convolve) and (found := find(operation, flow, target)):
            block, parts = found
            blocks.setdefault(parts[-1], block.absorbing(*parts))
    if not blocks:
        return flow
    return flow.with_operations(blocks.get(op, op) for op in flow.operations).without_unused()


def _excitation_after(writer: Convolve, flow: Dataflow, target: Target) -> _Found | None:
    """Only after a convolution, which can write its channels last."""
    x = writer.result
    axes = tuple(axis for axis in range(1, x.ndim) if axis != writer.channel_axis)
    mean = next((each for each in flow.readers[x] if isinstance(each, Reduce)), None)
    if not mean or (mean.kind, mean.inputs, mean.shape, mean.axes) != ("mean", (x,), x.shape, axes):
        return None
    *steps, last = _steps_from(mean, flow)
    products = [step for step in steps if isinstance(step, Product)]
    layers = [
        layer for each in products if _is_dense(each, x.shape[0]) and (layer := layer_of(each))
    ]
    if not (isinstance(last, Map) and len(products) == len(layers) == 2 and x.size):
        return None
    gates, (first, second) = steps[-1].result, layers
    others = [value for value in last.inputs if value not in (gates, x)]
    if not (
        isinstance(mean.before, Operand)
        and mean.after is None
        and with_rank(gates.shape, x.ndim) == mean.result.shape
        and len(others) == len(last.inputs) - 2 <= 1
        and all(v.shape == x.shape and v.dtype == x.dtype for v in (*others, last.result))
        and all(step.result.dtype == x.dtype for step in steps)
    ):
        return None
    gate = Gate(
        samples=x.shape[0],
        positions=math.prod(x.shape[axis] for axis in axes),
        channels=x.shape[writer.channel_axis],
        units=products[0].result.shape[products[0].channel_axis],
        hidden=first.activation,
        gate=second.activation,
        gated=renumbered(last.expression, last.inputs, (gates, x, *others)),
    )
    channels_last = ending_in(writer.channel_axis, x.ndim)
    inputs = {
        "x": (x, channels_last),
        "first": (first.weights, first.order[::-1]),
        "second": (second.weights, second.order),
        "first_bias": (first.bias, (0,)),
        "second_bias": (second.bias, (0,)),
        "other": (others[0] if others else None, channels_last),
    }
    fields = _fields(inputs, channels_last)
    block = SqueezeAndExcite(last.name, outputs=last.outputs, gate=gate, **fields)
    return (block, [*steps, last]) if gate.is_supported else None


def _steps_from(first: Operation, flow: Dataflow) -> list[Operation]:
    """While nothing else reads them: reshapes and products, and then one more operation."""
    steps = [first]
    while len(readers := flow.readers[steps[-1].result]) == 1 and (reader := readers[0]):
        is_fed = reader.inputs[0] is steps[-1].result
        steps.append(reader)
        if not (is_fed and isinstance(reader, Reshape | Product)):
            break
    return steps


def _is_dense(product: Product, samples: int) -> bool:
    """Whether it multiplies one row for each sample."""
    x, axis = product.inputs[0], 0 if isinstance(product, Convolve) else 1
    has_rows = x.shape[axis] == samples and x.size == samples * sizes_of(product)[0][1]
    return has_rows and _is_pointwise(product)


def _expansion_from(wide: Convolve, flow: Dataflow, target: Target) -> _Found | None:
    """A 1x1 convolution, or a stem on the planes of an input, that only a depthwise one reads."""
    x, (depthwise, *others) = wide.inputs[0], flow.readers[wide.result]
    if others or not isinstance(depthwise, Convolve) or x.ndim != 4:
        return None
    is_stem = not _is_pointwise(wide)
    if is_stem and not (x in flow.inputs and wide.problem.layout == ("NCHW",) * 3):
        return None
    problem, first, second = depthwise.problem, layer_of(wide), layer_of(depthwise)
    image, _, result = sizes_of(depthwise)
    if not (
        first
        and second
        and depthwise.inputs[0] is wide.result
        and flow.fixed.issuperset((first.weights, second.weights))
        and wide.problem.groups == 1
        and image[1] == problem.groups == result[1]
        and len({*wide.problem.layout[::2], *problem.layout[::2]}) == 1
    ):
        return None
    counts = image[0], math.prod(sizes_of(wide)[1][1:]), image[1]
    stem = _windows(wide) if is_stem else None
    expansion = Expansion(*counts, _windows(depthwise), first.activation, second.activation, stem)
    channels_last = ending_in(wide.channel_axis, 4)
    inputs = {
        "x": (x, natural(4) if is_stem else channels_last),
        "first": (first.weights, first.order),
        "second": (second.weights, second.order),
        "first_bias": (first.bias, (0,)),
        "second_bias": (second.bias, (0,)),
    }
    name, fields = depthwise.name, _fields(inputs, channels_last)
    block = ExpandAndFilter(name, outputs=depthwise.outputs, expansion=expansion, **fields)
    return (block, [wide, depthwise]) if expansion.suits(target) else None


def _windows(convolution: Convolve) -> tuple[Window, Window]:
    problem, (x, w, y) = convolution.problem, sizes_of(convolution)
    before = (padding for padding, _ in problem.padding)
    down, across = map(Window, x[2:], y[2:], w[2:], problem.stride, problem.dilation, before)
    return down, across


def layer_of(product: Product) -> _Layer | None:
    problem, (_, weights, *rest) = product.problem, product.inputs
    is_convolution = isinstance(product, Convolve)
    if problem.direction != "forward" or (is_convolution and problem.transposed):
        return None
    if product.solver is not None or len(rest) > problem.bias:
        return None
    own = Operand(0, product.result.dtype)
    activated = apply(problem.activation, own) if problem.activation else own
    activation = substitute(product.after, {0: activated}) if product.after else activated
    order = ending_in(0 if is_convolution else 2, weights.ndim)
    return _Layer(weights, order, rest[0] if rest else None, activation)


def _is_pointwise(product: Product) -> bool:
    problem = product.problem
    steps = {*sizes_of(product)[1][2:], *problem.stride, problem.groups}
    return steps == {1} and not any(map(any, problem.padding))


def sizes_of(product: Product) -> list[Shape]:
    """Of x, w and y, with the channels first."""
    problem = product.problem
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    return list(map(channels_first, shapes, problem.layout))


def ending_in(axis: int, rank: int) -> Order:
    return (*(other for other in natural(rank) if other != axis), axis)


def _fields(inputs: _Inputs, result: Order) -> dict[str, Any]:
    given = [(value, role, order) for role, (value, order) in inputs.items() if value]
    values, roles, orders = zip(*given, strict=True)
    return {"inputs": values, "roles": roles, "orders": (*orders, result)}
