import uuid

import numpy as np
import pyopencl as cl
import pytest

import graphconv

FOREIGN = graphconv.Graph().input("x", (2, 4, 6, 6), "float32")


class Case:
    def __init__(self):
        self.g = graphconv.Graph()
        self.x = self.g.input("x", (2, 4, 6, 6), "float32")
        self.w = self.g.constant(np.ones((4, 4, 3, 3), np.float32), name="w")
        self.half = self.g.input("half", (2, 4, 6, 6), "float16")
        self.pairs = self.g.input("pairs", (2, 4, 6, 6), "complex64")
        self.ints = self.g.input("ints", (2, 4, 6, 6), "int32")
        self.empty = self.g.input("empty", (0, 4))
        self.g.output("y", self.x)

    def kernel(self, **changes):
        usual = {"inputs": [self.x], "outputs": [((4,), "float32")], "global_size": (4,)}
        return self.g.kernel("source", "f", **usual | changes)


MISTAKES = {
    "condition is False.*graph.equal": lambda c: c.g.where(c.x == 0, 1, c.x),
    "w is a ndarray.*graph.constant": lambda c: c.g.forward(c.x, np.ones((4, 4, 3, 3))),
    "b is the tensor 'x' of another graph": lambda c: c.g.add(c.x, FOREIGN),
    "tensor is None": lambda c: c.g.output("z", None),
    "name 'w' is taken": lambda c: c.g.relu(c.x, name="w"),
    "name is 3": lambda c: c.g.relu(c.x, name=3),
    "'y' is that of an output already": lambda c: c.g.output("y", c.w),
    "'x' is that of an input already": lambda c: c.g.output("x", c.w),
    "'y' is that of an output; give": lambda c: c.g.input("y", (1,)),
    "'out' is that of a plan's own argument": lambda c: c.g.input("out", (1,)),
    r"shape \(2, -1\) holds -1": lambda c: c.g.input("z", (2, -1)),
    "at most 6 axes": lambda c: c.g.input("z", (1,) * 7),
    "elements of shape": lambda c: c.g.input("z", (10**6,) * 3),
    "dtype is 'text'": lambda c: c.g.input("z", (1,), "text"),
    "array's type is object": lambda c: c.g.constant(np.array([None])),
    r"b of add is float16.*graph.cast\(b, 'float32'\)": lambda c: c.g.add(c.x, c.half),
    "w of forward is float32": lambda c: c.g.forward(c.half, c.w),
    "do not broadcast": lambda c: c.g.add(c.x, c.w),
    "y of relu_backward has shape": lambda c: c.g.relu_backward(c.x, c.w),
    "bias of forward has shape": lambda c: c.g.forward(c.x, c.w, c.w),
    "dy of backward_data has shape": lambda c: c.g.backward_data(c.x, c.w, c.x.shape),
    "complex64, which relu does not take": lambda c: c.g.relu(c.pairs),
    "complex128, which cast does not take": lambda c: c.g.cast(c.x, "complex128"),
    "in 'mine', x is int32, but exp takes floats": lambda c: c.g.exp(c.ints, name="mine"),
    "divide takes floats": lambda c: c.ints / 2,
    "b is 0.5, which int32 cannot hold": lambda c: c.ints * 0.5,
    "b is a ndarray": lambda c: c.x + np.ones(6, np.float32),
    "a is a ndarray": lambda c: np.ones(6, np.float32) + c.x,
    "a is a int": lambda c: c.g.add(1, 2),
    "operation is 'flor'": lambda c: c.g.map("flor", c.x),
    "floor takes 1 operands": lambda c: c.g.map("floor", c.x, c.x),
    "names an axis twice": lambda c: c.g.sum(c.x, (1, -3)),
    r"axis is \(0, 1\)": lambda c: c.g.argmax(c.x, (0, 1)),
    "mean takes floats": lambda c: c.g.mean(c.ints),
    "an empty axis has no max": lambda c: c.g.max(c.empty, 0),
    r"mean has shape \(4, 4, 3, 3\)": lambda c: c.g.batch_norm(c.x, c.w, 1),
    "eps is -1": lambda c: c.g.layer_norm(c.x, eps=-1),
    "groups is 3, which does not divide": lambda c: c.g.group_norm(c.x, 3),
    "does not hold the 288 cells": lambda c: c.g.reshape(c.x, (5, -1)),
    r"holds -1": lambda c: c.g.reshape(c.x, (-1, -1)),
    "name each of the 4 axes": lambda c: c.g.transpose(c.x, (1, 0)),
    "smaller than x's": lambda c: c.g.broadcast_to(c.x, (4, 6, 6)),
    "sections is 3": lambda c: c.g.split(c.x, 3, 1),
    r"name 'w' is taken in": lambda c: c.g.split(c.x, 2, name="w"),
    "index 2 is out of range for axis 0": lambda c: c.x[2],
    "graph.take for a list": lambda c: c.x[[0, 1]],
    "step is not 0": lambda c: c.x[::0],
    "too long for the shape": lambda c: c.x[0, 0, 0, 0, 0],
    "indices holds -7": lambda c: c.g.take(c.x, [0, -7], 3),
    "indices is float32": lambda c: c.g.take(c.x, c.x, 3),
    "widths is .*each of the 4 axes": lambda c: c.g.pad(c.x, [(1, 1)] * 3),
    "widths -1 holds -1": lambda c: c.g.pad(c.x, -1),
    "only mode 'constant'": lambda c: c.g.pad(c.empty, 1, "edge"),
    "mode is 'area'": lambda c: c.g.resize(c.x, 9, mode="area"),
    "a's last axis must have": lambda c: c.x @ c.w,
    "no longer exists": lambda c: FOREIGN + 1,
    "no memory for its snapshot": lambda c: c.g.constant(
        np.broadcast_to(np.float32(1), (10**6,) * 2)
    ),
    "did you mean 'stride'": lambda c: c.g.forward(c.x, c.w, strides=2),
    "pass it to graphconv.plan": lambda c: c.g.forward(c.x, c.w, workspace_limit=0),
    "an entry of allow": lambda c: c.g.forward(c.x, c.w, allow="fast"),
    "tensors is empty": lambda c: c.g.concat([], 0),
    "tensors is Graph": lambda c: c.g.concat(c.x, 0),
    "axis is 4": lambda c: c.g.concat([c.x], 4),
    "differ only on axis 0": lambda c: c.g.concat([c.x, c.w], 0),
    "could hold nothing else": lambda c: c.g.max_pool(c.x, 3, padding=3),
    "exceeds an input of": lambda c: c.g.max_pool(c.x, 7),
    "stride is 0": lambda c: c.g.max_pool(c.x, 2, stride=0),
    "average_pool takes floats": lambda c: c.g.average_pool(c.ints, 2),
    r"scalars\[0\] is 2.0": lambda c: c.kernel(scalars=[2.0]),
    "outputs is empty": lambda c: c.kernel(outputs=[]),
    r"outputs\[0\] is \(4,\)": lambda c: c.kernel(outputs=((4,), "float32")),
    "does not divide global_size": lambda c: c.kernel(local_size=(3,)),
    "nothing would write the output": lambda c: c.kernel(global_size=(4, 0)),
    "one to three sizes": lambda c: c.kernel(global_size=(1, 1, 1, 1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_the_graph_unchanged(message):
    case = Case()
    before = case.g._flow()
    with pytest.raises(graphconv.ProblemError, match=message):
        MISTAKES[message](case)
    assert case.g._flow() == before


async def test_planning_names_what_is_wrong(runtime):
    with pytest.raises(graphconv.ProblemError, match="no outputs"):
        await graphconv.plan(graphconv.Graph(), runtime=runtime)
    case = Case()
    case.g.output("z", case.g.forward(case.x, case.w, name="layer"))
    with pytest.raises(graphconv.SolverError, match="not 1x1"):
        await graphconv.plan(case.g, runtime=runtime, solver="gemm_1x1")
    with pytest.raises(graphconv.ProblemError, match="workspace_limit is -1"):
        await graphconv.plan(case.g, runtime=runtime, workspace_limit=-1)
    case = Case()
    case.g.output("z", case.g.forward(case.x, case.w, name="narrow", solver="gemm_1x1"))
    with pytest.raises(graphconv.SolverError, match=r"in 'narrow'.*not 1x1"):
        await graphconv.plan(case.g, runtime=runtime)


@pytest.mark.parametrize(
    ("outputs", "scalars", "message"),
    [
        (
            1,
            [np.int64(8), np.float32(1)],
            r"1 of 'f' is 'float\* y', but node 'mine' passes an int",
        ),
        (3, [], "2 of 'f' is 'float by', but node 'mine' passes a tensor"),
        (2, [np.int32(1)], "'float by', but node 'mine' passes an integer"),
    ],
)
async def test_arguments_that_would_crash_or_be_misread_are_refused(
    runtime, outputs, scalars, message
):
    # A driver may report the parameters only when it compiles, so no case may come from a cache.
    source = "kernel void f(global float *x, global float *y, float by) { *x = *y = by; }"
    source += "" if runtime.device.type & cl.device_type.CPU else f"// {uuid.uuid4()}"
    graph, launch = graphconv.Graph(), {"global_size": 1, "scalars": scalars, "name": "mine"}
    graph.output("y", graph.kernel(source, "f", outputs=[(1, "float32")] * outputs, **launch)[0])
    with pytest.raises(graphconv.ProblemError, match=message):
        await graphconv.plan(graph, runtime=runtime)


def test_a_constant_larger_than_the_memory_is_refused_even_if_it_could_be_allocated(monkeypatch):
    monkeypatch.setattr("graphconv.scheduler.device.host.memory_bytes", lambda: 1 << 20)
    with pytest.raises(graphconv.ProblemError, match="no memory for its snapshot"):
        graphconv.Graph().constant(np.broadcast_to(np.float32(1), (1024, 1024)))
