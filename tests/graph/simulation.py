"""Runs a lowered graph with NumPy in place of the kernels.

Compiles limit how many graphs a device can check. This checks all the rest on thousands: the
passes, the strides, the places in concatenations, the constants, the edges and the workspace.
"""

import itertools
import random

import numpy as np
from torch.nn import functional

from graphconv.graph.lowering import emitter, templates
from graphconv.graph.lowering.constants import with_constants
from graphconv.graph.operations.blocks import ExpandAndFilter
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.map import Map
from graphconv.graph.operations.matmul import MatMul
from graphconv.graph.operations.reductions import Reduce, Rows
from graphconv.graph.operations.resampling import Gather, Pad, Pool, Resize
from graphconv.graph.operations.user_kernel import UserKernel
from graphconv.kernels.common.expression import evaluate
from graphconv.kernels.common.window import Window
from graphconv.problem.problem import Problem
from graphconv.problem.reference import reference
from graphconv.scheduler.plan.schedule import make_schedule
from graphconv.scheduler.plan.tasks import Node, Program, Role, read, write
from tests.graph.random_graphs import by_torch, wide

_work = {}
_numbers = itertools.count()


def _ended(product, sums, arrays):
    sums = np.asarray(sums).astype(product.result.dtype)
    extras = arrays[product.operand_count :]
    return evaluate(product.after, [sums, *extras]) if product.after else sums


def _convolve(op, arrays):
    first, second, result = op.orders()
    operands = (
        arrays[0].transpose(first),
        arrays[1].transpose(second),
        *arrays[2 : op.operand_count],
    )
    return _ended(op, reference(op.problem, *operands).transpose(np.argsort(result)), arrays)


def _expansion(op, arrays):
    both, given = (
        op.expansion,
        dict(zip(op.roles, map(np.transpose, arrays, op.orders), strict=True)),
    )

    def layer(x, w, bias, windows, activation, groups=1):
        w, (down, across) = np.moveaxis(w, 3, 0), windows
        padding = [(axis.padding, axis.taps) for axis in windows]
        options = {"padding": padding, "stride": down.stride, "groups": groups, "layout": "NHWC"}
        y = reference(Problem("forward", x.shape, w.shape, **options), x, w)
        y = y[:, : down.positions, : across.positions] + given.get(bias, 0)
        return evaluate(activation, [y.astype(np.float32)])

    x, w, taps = given["x"], given["first"], both.windows[0].taps
    if both.stem:
        x, w = np.moveaxis(x, 1, 3), np.moveaxis(w, 0, 2)
    else:
        w = w.reshape(1, 1, both.channels, -1)
    windows = both.stem or [Window(size, size) for size in x.shape[1:3]]
    wide = layer(x, w, "first_bias", windows, both.expanded)
    w = given["second"].reshape(taps, taps, 1, -1)
    y = layer(wide, w, "second_bias", both.windows, both.filtered, both.features)
    return y.transpose(np.argsort(op.orders[-1]))


def _matmul(op, arrays):
    a, b, *bias = (array.astype(np.float64) for array in arrays[: op.operand_count])
    return _ended(op, a @ b + sum(bias), arrays)


def _over_axes(op, arrays):
    x = wide(np.broadcast_to(evaluate(op.before, arrays), op.shape))
    over = {"axis": op.axes[0] if op.kind.startswith("arg") else op.axes, "keepdims": True}
    if op.kind == "softmax":
        own = (powers := np.exp(x - x.max(**over))) / powers.sum(**over)
    elif op.kind == "log_softmax":
        own = (shifted := x - x.max(**over)) - np.log(np.exp(shifted).sum(**over))
    elif op.kind == "rms":
        own = x / np.sqrt((x * x).mean(**over) + op.eps)
    elif op.kind == "normalize":
        x = x.astype(np.longdouble)  # NumPy adds strided cells one by one, which drifts
        own = (x - x.mean(**over)) / np.sqrt(x.var(**over) + op.eps)
    else:
        own = getattr(x, op.kind)(**over)
    return evaluate(op.after, [*arrays, own.astype(op.core_type)]) if op.after else own


def _on_image(axes, function, x):
    channel = 1 if axes[1] is None else -1
    return np.moveaxis(by_torch(function, np.moveaxis(x, channel, 1)), 1, channel)


def _pool(op, arrays):
    window = next(window for window in op.windows if window)
    function = getattr(
        functional, f"{'max' if op.mode == 'max' else 'avg'}_pool{arrays[0].ndim - 2}d"
    )
    return _on_image(
        op.windows, lambda x: function(x, window.taps, window.stride, window.before), arrays[0]
    )


def _resize(op, arrays):
    size = [n for n, sampling in zip(op.result.shape, op.samplings, strict=True) if sampling]
    mode = ["linear", "bilinear", "trilinear"][len(size) - 1] if op.mode == "linear" else op.mode
    return _on_image(op.samplings, lambda x: functional.interpolate(x, size, mode=mode), arrays[0])


MEANINGS = {
    Map: lambda op, arrays: evaluate(op.expression, arrays),
    Convolve: _convolve,
    ExpandAndFilter: _expansion,
    MatMul: _matmul,
    Reduce: _over_axes,
    Rows: _over_axes,
    Pad: lambda op, arrays: np.pad(arrays[0], op.widths, op.mode),
    Pool: _pool,
    Resize: _resize,
    Gather: lambda op, arrays: np.take_along_axis(*arrays, op.axis),
    UserKernel: lambda op, arrays: -arrays[0],
    emitter._Copy: lambda op, arrays: arrays[0],
}


def _add_nodes(op, tasks, inputs, outputs, site):
    def seen(value, view, memory):
        size = value.dtype.itemsize
        strides = [stride * size for stride in view.strides]
        return np.ndarray(
            value.shape, value.dtype, memory, view.offset * size * bool(value.size), strides
        )

    def work(memories):
        *arrays, result = map(seen, op.inputs + op.outputs, inputs + outputs, memories)
        with np.errstate(all="ignore"):
            result[...] = np.asarray(MEANINGS[type(op)](op, arrays)).astype(result.dtype)

    _work[program := Program(str(next(_numbers)))] = work
    arguments = (*(read(view.tensor) for view in inputs), write(outputs[0].tensor))
    tasks.add(Node("own", "simulated", program, "work", arguments, (1,), None, 1e-3))


def simulate_kernels(monkeypatch):
    _work.clear()
    templates._slot.cache_clear()
    for kind in MEANINGS:
        monkeypatch.setattr(kind, "add_nodes", _add_nodes)


def run(lowered, inputs, limit=None):
    made = {}
    for setup in lowered.setup.graphs(lowered.setup.recipes):
        made |= {name: array.tobytes() for name, array in _run(setup, {}, None).items()}
    return _run(with_constants(lowered.tasks, made), inputs, limit)


def _run(tasks, inputs, limit):
    """In the schedule's workspace, and in a random order that its edges allow."""
    schedule = make_schedule(
        tasks, alignment=256, queues=4, workspace_limit=limit, concurrent_writes=True
    )
    workspace, memory = np.full(schedule.workspace_bytes, 0xFF, np.uint8), {}
    for name, tensor in tasks.tensors.items():
        if tensor.role is Role.TEMPORARY:
            memory[name] = workspace[schedule.buffers[name].offset :][: tensor.nbytes]
        elif tensor.role is Role.OUTPUT:
            memory[name] = np.full(tensor.nbytes, 0xFF, np.uint8)
        else:
            memory[name] = inputs[name].tobytes() if tensor.role is Role.INPUT else tensor.data
    rng, depth = random.Random(0), {}
    for name in tasks.nodes:
        depth[name] = max(map(depth.get, schedule.graph.pred[name]), default=0) + rng.random()
    for name in sorted(depth, key=depth.get):
        node = tasks.nodes[name]
        _work[node.program]([memory[use.tensor.name] for use in node.accesses])
    outputs = (tensor for tensor in tasks.tensors.values() if tensor.role is Role.OUTPUT)
    return {t.name: memory[t.name].view(t.dtype).reshape(t.shape) for t in outputs}
