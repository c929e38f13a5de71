"""The convolution functions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from graphconv.api.arrays import as_array, common_context, native
from graphconv.api.current import current_runtime
from graphconv.api.oversize import can_slice, check_results_fit, convolve_in_slices
from graphconv.api.planning import (
    PlanOptions,
    bias_gradient_plan,
    cached_plan,
    log_problem,
    problem_plan,
    selection_key,
    selection_of,
    small_recipe,
)
from graphconv.api.plans import Arrays, Recipe, Signature, check_arrays
from graphconv.api.runtime import Runtime
from graphconv.api.spelling import spelling
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.small_graphs import backward_flow
from graphconv.kernels.common.target import Target
from graphconv.problem import options as checks
from graphconv.problem.keywords import check_keywords
from graphconv.problem.options import Layout, Padding, PerAxis
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.threads.waiting import checkpoint

MAX_PROBLEMS = 4096


class Options(PlanOptions, total=False):
    stride: PerAxis
    """One integer, or one for each spatial axis."""
    padding: Padding
    """An integer, an integer or (before, after) for each axis, "valid" or "same"."""
    dilation: PerAxis
    groups: int
    transposed: bool
    output_padding: PerAxis
    layout: Layout
    """"NCHW" or "NHWC", or a triple of them for x, w and y."""
    out: Any
    """An array to fill and return; for `backward`, a tuple of three."""


_NOT_GEOMETRY = PlanOptions.__optional_keys__ | {"out"}


@dataclass(frozen=True, eq=False)
class _Checked:
    """Hashed by identity, which is quicker than hashing its problem."""

    problem: Problem
    operands: Signature
    results: Signature


_problems: dict[Hashable, _Checked] = {}


async def forward(
    x: Any, w: Any, bias: Any = None, *, activation: str | None = None, **options: Unpack[Options]
) -> Any:
    """y: the cross-correlation of x with w, plus `bias`, through `activation`, such as "relu"."""
    inputs = {"x": as_array("x", x), "w": as_array("w", w)}
    if bias is not None:
        inputs["bias"] = as_array("bias", bias)
    check_keywords("forward", options, Options.__optional_keys__)
    fused = {**options, "bias": bias is not None, "activation": activation}
    x, w = inputs["x"], inputs["w"]
    return await _convolve(_checked("forward", x.shape, w.shape, x.dtype, fused), inputs, options)


async def backward_data(
    dy: Any, w: Any, input_shape: Sequence[int], **options: Unpack[Options]
) -> Any:
    """dx: the gradient for an input of `input_shape`. dy is the one before any activation."""
    dy, w = as_array("dy", dy), as_array("w", w)
    check_keywords("backward_data", options, Options.__optional_keys__)
    checked = _checked("backward_data", input_shape, w.shape, dy.dtype, options)
    return await _convolve(checked, {"dy": dy, "w": w}, options)


async def backward_weights(
    x: Any, dy: Any, weight_shape: Sequence[int], **options: Unpack[Options]
) -> Any:
    """dw: the gradient for weights of `weight_shape`."""
    x, dy = as_array("x", x), as_array("dy", dy)
    check_keywords("backward_weights", options, Options.__optional_keys__)
    checked = _checked("backward_weights", x.shape, weight_shape, x.dtype, options)
    return await _convolve(checked, {"x": x, "dy": dy}, options)


async def backward_bias(
    dy: Any, *, layout: Layout = "NCHW", out: Any = None, runtime: Runtime | None = None
) -> Any:
    """db: the sum of dy over all but its channels."""
    dy = as_array("dy", dy)
    shape = checks.tensor_shape("dy's shape", dy.shape, batched=True)
    dtype, order = checks.element_type(dy.dtype), checks.layout_triple(layout)[2]
    inputs, operands = {"dy": dy}, {"dy": (shape, dtype)}
    results = {"db": (checks.channels_first(shape, order)[1:2], dtype)}
    outs = check_arrays(inputs, operands, {} if out is None else {"db": out}, results)
    state = await _enter(runtime, inputs, outs)
    check_results_fit(state, results, outs)
    plan = await bias_gradient_plan(state, shape, dtype, order)
    db = (await plan._run(inputs, outs))["db"]
    return db if out is None else out


async def backward(
    x: Any,
    w: Any,
    dy: Any,
    *,
    needs: Sequence[bool] = (True, True, True),
    **options: Unpack[Options],
) -> tuple[Any, Any, Any]:
    """(dx, dw, db), from one graph with one workspace. Those that `needs` leaves out are None."""
    inputs = {"x": as_array("x", x), "w": as_array("w", w), "dy": as_array("dy", dy)}
    check_keywords("backward", options, Options.__optional_keys__)
    x, w = inputs["x"], inputs["w"]
    data, weights = (
        _checked(direction, x.shape, w.shape, x.dtype, options)
        for direction in ("backward_data", "backward_weights")
    )
    operands = {"x": weights.operands["x"], "w": data.operands["w"], "dy": data.operands["dy"]}
    (shape, dtype), order = operands["dy"], data.problem.layout[2]
    bias = {"db": (checks.channels_first(shape, order)[1:2], dtype)}
    results = {**data.results, **weights.results, **bias}
    wanted, given = _wanted_gradients(needs, options.get("out"))
    outs = check_arrays(inputs, operands, given, results)
    problems = [c.problem for c in (data, weights) if c.problem.result[0] in wanted]
    for problem in problems:
        log_problem(problem)
    state = await _enter(options.get("runtime"), inputs, outs)
    check_results_fit(state, {name: results[name] for name in wanted}, outs)
    selection = selection_of(options)

    def lower(target: Target) -> Recipe:
        title = f"backward ({', '.join(wanted)}) {operands['x'][0]} * {operands['w'][0]} {dtype}"
        return small_recipe(title, backward_flow(data.problem, wanted), target, selection)

    plan = await cached_plan(state, (data.problem, wanted, selection_key(selection)), lower)
    gradients = await plan._run(inputs, outs) | given
    return gradients.get("dx"), gradients.get("dw"), gradients.get("db")


def _wanted_gradients(needs: Any, out: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of the gradients to compute, and the arrays given for them."""
    names = ("dx", "dw", "db")
    if not checks.is_sequence(needs) or len(needs) != 3:
        raise ProblemError(f"needs is {checks.shown(needs)}; give three flags: for dx, dw and db")
    flags = [checks.flag("needs", flag) for flag in needs]
    wanted = tuple(name for name, flag in zip(names, flags, strict=True) if flag)
    if out is None:
        return wanted, {}
    if not isinstance(out, tuple | list) or len(out) != 3:
        raise ProblemError(
            f"out is a {type(out).__name__} that does not hold three entries; "
            "pass a tuple with an array or None for each of dx, dw and db"
        )
    given = {name: array for name, array in zip(names, out, strict=True) if array is not None}
    if unwanted := [name for name in given if name not in wanted]:
        raise ProblemError(
            f"out has an array for {unwanted[0]}, which needs={checks.shown(needs)} leaves out; "
            "pass None in its place"
        )
    return wanted, given


def _checked(
    direction: str, input_shape: Any, weight_shape: Any, dtype: DType, options: Mapping[str, Any]
) -> _Checked:
    """The problem that a call describes. Checking takes longer than a small convolution."""
    geometry = {k: v for k, v in options.items() if k not in _NOT_GEOMETRY}
    # Only a shape that the caller wrote out can hold anything but integers.
    key = (
        direction,
        spelling(input_shape) if direction == "backward_data" else input_shape,
        spelling(weight_shape) if direction == "backward_weights" else weight_shape,
        dtype,
        *geometry,
        *map(spelling, geometry.values()),
    )
    checked = _problems.get(key)
    if checked is None:
        problem = Problem(direction, input_shape, weight_shape, native(dtype), **geometry)
        name = problem.result[0]
        if len(_problems) >= MAX_PROBLEMS:
            _problems.clear()
        checked = _problems[key] = _Checked(problem, problem.operands, {name: problem.result[1:]})
    return checked


async def _convolve(checked: _Checked, inputs: Arrays, options: Options) -> Any:
    operands, results = checked.operands, checked.results
    (name,) = results
    out = options.get("out")
    outs = check_arrays(inputs, operands, {} if out is None else {name: out}, results)
    log_problem(checked.problem)
    state = await _enter(options.get("runtime"), inputs, outs)
    selection, shortcuts = selection_of(options), state.plans.shortcuts
    key = (checked, selection_key(selection))
    if (plan := shortcuts.get(key)) is None:
        sizes = (math.prod(s) * t.itemsize for s, t in (*operands.values(), *results.values()))
        too_large = max(sizes) > state.engine.info.max_allocation_bytes
        if too_large and can_slice(state, checked.problem, {**inputs, **outs}):
            whole = await convolve_in_slices(
                state, checked.problem, inputs, outs.get(name), selection
            )
            return whole if out is None else out
        check_results_fit(state, results, outs)
        if len(shortcuts) >= MAX_PROBLEMS:
            shortcuts.clear()
        plan = shortcuts[key] = await problem_plan(state, checked.problem, selection)
    result = (await plan._run(inputs, outs))[name]
    return result if out is None else out


async def _enter(runtime: Runtime | None, inputs: Arrays, outs: Arrays) -> RuntimeState:
    context = common_context([*inputs.items(), *outs.items()])
    state = await current_runtime(runtime, context)._ready(context)
    await checkpoint()
    return state
