"""Seeded random problems and operands, and checks of a solver's graph against the reference."""

import math

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.lowering.lower import lower
from graphconv.graph.small_graphs import bias_gradient_flow
from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.epilogue import Chain
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.problem import DIRECTIONS, Problem
from graphconv.problem.reference import reference
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.selection.choose import emit_choice
from graphconv.selection.request import make_request
from tests.support import serial

LAYOUTS = ("NCHW", "NHWC")


def make_problem(direction, n, c, k, sizes, taps, dtype="float32", *, layout="NCHW", **options):
    """From the sizes by name, whatever the layout."""
    layouts = (layout,) * 3 if isinstance(layout, str) else layout
    groups = options.get("groups", 1)
    pair = (c, k // groups) if options.get("transposed") else (k, c // groups)
    x, w = (
        (outer, channel, *axes) if name == "NCHW" else (outer, *axes, channel)
        for (outer, channel), axes, name in zip(
            ((n, c), pair), (sizes, taps), layouts, strict=False
        )
    )
    return Problem(direction, x, w, dtype, layout=layouts, **options)


def random_problem(rng, direction=None, dtype="float32", **fixed):
    """Anything from 1D to 3D. `fixed` overrides `rank` or any argument of `make_problem`."""
    direction = direction or str(rng.choice(DIRECTIONS))

    def each(low, high):
        return tuple(int(value) for value in rng.integers(low, high + 1, rank))

    while True:
        rank = fixed.get("rank") or int(rng.choice([1, 2, 2, 3]))
        groups = fixed.get("groups") or int(rng.choice([1, 1, 2, 3]))
        transposed = fixed.get("transposed", bool(rng.random() < 0.3))
        stride = each(1, 4 if rank < 3 else 2)
        dilation = each(1, 3) if rng.random() < 0.4 else (1,) * rank
        stride, dilation = fixed.get("stride", stride), fixed.get("dilation", dilation)
        paddings = [
            0,
            1,
            "valid",
            "same",
            each(0, 3),
            tuple(zip(each(0, 4), each(0, 4), strict=True)),
        ]
        mixed = tuple(str(name) for name in rng.choice(LAYOUTS, 3))
        arguments = {
            "n": int(rng.integers(1, 5)),
            "c": groups * int(rng.choice([1, 2, 3, 5, 8, 17])),
            "k": groups * int(rng.choice([1, 2, 4, 7, 16, 19])),
            "sizes": each(1, (40, 14, 7)[rank - 1]),
            "taps": each(1, (7, 4, 3)[rank - 1]),
            "stride": stride,
            "dilation": dilation,
            "padding": paddings[rng.integers(len(paddings))],
            "groups": groups,
            "transposed": transposed,
            "layout": (*LAYOUTS, mixed)[rng.integers(3)],
        }
        if transposed:
            bounds = np.broadcast_to(np.maximum(stride, dilation), rank)
            arguments["output_padding"] = tuple(int(rng.integers(bound)) for bound in bounds)
        if direction == "forward":
            arguments["bias"] = bool(rng.random() < 0.5)
            arguments["activation"] = "relu" if rng.random() < 0.3 else None
        arguments |= {name: value for name, value in fixed.items() if name != "rank"}
        try:
            return make_problem(direction, dtype=dtype, **arguments)
        except ProblemError:
            continue  # an output with no cells, or "same" with transposed


def integer_operands(problem, rng):
    """Small enough for every partial sum to be exact in float32."""
    terms = problem.flops // 2 // max(math.prod(problem.result[1]), 1) * math.prod(problem.stride)
    assert 9 * terms < 2**24
    return {
        name: rng.integers(-3, 4, shape).astype(dtype)
        for name, (shape, dtype) in problem.operands.items()
    }


def run(problem, tasks, operands):
    """Outputs and temporaries start as NaN."""
    return serial.run(tasks, operands)[problem.result[0]]


def assert_right(problem, choice, operands):
    """Exact on small integers, or within the solver's bound if it states one."""
    got, want = run(problem, choice.tasks, operands), reference(problem, *operands.values())
    where = f"{problem.command} -S {choice.solver.name} with {choice.solution.config}"
    if choice.solver.error_bound:
        limit = error_limit(problem.dtype, solver_bound=choice.solver.error_bound)
        assert deviation(got, want).within(limit), where
    else:
        rounded = want.astype(got.dtype).astype(np.float64)
        np.testing.assert_array_equal(got.astype(np.float64), rounded, err_msg=where)


def run_with_chain(problem, choice, target, operands, expression, extras):
    """`extras` are the arrays of operand 1 and on. They are broadcast to the result's shape."""
    tasks, views = TaskGraph(), []
    tasks.tensors.update(make_request(problem, target, (), None).tensors)
    named = {f"extra{i}": array for i, array in enumerate(extras)}
    for name, array in named.items():
        spread = np.broadcast_to(np.ascontiguousarray(array), problem.result[1])
        strides = tuple(stride // array.itemsize for stride in spread.strides)
        views.append(Strided(tasks.tensor(name, array.shape, array.dtype, Role.INPUT), strides))
    chain = Chain(expression, tuple(views))
    emit_choice(tasks, "a.", problem, choice, tasks.tensors, target, chain=chain)
    return run(problem, tasks, operands | named)


def run_with_residual(problem, choice, target, operands, addend):
    """relu(the convolution + addend)"""
    total = apply("add", Operand(0, addend.dtype), Operand(1, addend.dtype))
    return run_with_chain(problem, choice, target, operands, apply("relu", total), [addend])


def bias_gradient_tasks(shape, dtype, layout, target, limit=None):
    return lower(bias_gradient_flow(shape, dtype, layout), target, workspace_limit=limit).tasks
