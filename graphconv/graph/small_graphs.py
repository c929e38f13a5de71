"""The graphs behind the convolution functions."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from graphconv.graph.building.products import bias_gradient
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.operation import Operation
from graphconv.graph.tensor import GraphTensor
from graphconv.problem import options
from graphconv.problem.options import Layout
from graphconv.problem.problem import Problem


def convolution_flow(problem: Problem) -> Dataflow:
    """Its one operation has no name, so its nodes are called as the solver calls them."""
    inputs = tuple(GraphTensor(name, *kind) for name, kind in problem.operands.items())
    result = GraphTensor(*problem.result)
    return Dataflow(inputs, {}, (Convolve("", inputs, (result,), problem),), {result.name: result})


def bias_gradient_flow(shape: Any, dtype: Any, layout: Layout) -> Dataflow:
    """From "dy" to "db". Of a triple of layouts, the last counts."""
    shape = options.tensor_shape("dy's shape", shape, batched=True)
    dy = GraphTensor("dy", shape, options.element_type(dtype))
    operations = bias_gradient("bias_sum", dy, layout)
    return Dataflow((dy,), {}, tuple(operations), {"db": operations[-1].result})


def backward_flow(problem: Problem, wanted: Collection[str]) -> Dataflow:
    """From "x", "w" and "dy" to those of "dx", "dw" and "db" that are wanted."""
    shapes = {"x": problem.input_shape, "w": problem.weight_shape, "dy": problem.output_shape}
    inputs = {name: GraphTensor(name, shape, problem.dtype) for name, shape in shapes.items()}
    operations: list[Operation] = []
    outputs = {}
    for name, direction in (("dx", "backward_data"), ("dw", "backward_weights")):
        if name in wanted:
            gradient = replace(problem, direction=direction)
            outputs[name] = GraphTensor(*gradient.result)
            operands = tuple(inputs[role] for role in gradient.operands)
            operations.append(Convolve(name, operands, (outputs[name],), gradient))
    if "db" in wanted:
        operations += bias_gradient("db", inputs["dy"], problem.layout)
        outputs["db"] = operations[-1].result
    return Dataflow(tuple(inputs.values()), {}, tuple(operations), outputs)
