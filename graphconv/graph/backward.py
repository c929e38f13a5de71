"""The graph behind `graphconv.backward`."""

from collections.abc import Collection
from dataclasses import replace

from graphconv.graph.dataflow import BiasGradient, Dataflow
from graphconv.graph.draft import Draft
from graphconv.problem.options import channels_first
from graphconv.problem.problem import Problem


def backward_flow(problem: Problem, wanted: Collection[str]) -> Dataflow:
    """From "x", "w" and "dy" to those of "dx", "dw" and "db" that are wanted."""
    draft, dtype, layout = Draft(), problem.dtype, problem.layout[2]
    shapes = {"x": problem.input_shape, "w": problem.weight_shape, "dy": problem.output_shape}
    inputs = {name: draft.add_input(name, shape, dtype) for name, shape in shapes.items()}
    for name, direction in (("dx", "backward_data"), ("dw", "backward_weights")):
        if name in wanted:
            gradient = draft.convolve(replace(problem, direction=direction), inputs, name)
            draft.add_output(name, gradient)
    if "db" in wanted:
        shape = channels_first(shapes["dy"], layout)[1:2]
        draft.add_output(
            "db", draft.apply(BiasGradient, "db", [inputs["dy"]], shape, dtype, layout)
        )
    return draft.snapshot()
