"""The convolution functions."""

from collections.abc import Coroutine, Hashable, Mapping, Sequence
from typing import Any, Unpack

from pyopencl.array import Array

from graphconv.api.arrays import as_array, common_context, native
from graphconv.api.current import current_runtime
from graphconv.api.oversize import check_results_fit, convolve_in_slices, needs_slices
from graphconv.api.planning import (
    PlanOptions,
    bias_gradient_plan,
    cached_plan,
    log_problem,
    problem_plan,
    selection_key,
    selection_of,
    small_plan_data,
)
from graphconv.api.plans import Arrays, Plan, PlanData, check_arrays
from graphconv.api.runtime import Runtime
from graphconv.api.shortcuts import look_up, shortcuts_for
from graphconv.api.signatures import (
    Awaited,
    Backward,
    BackwardBias,
    BackwardData,
    BackwardWeights,
    BiasCallOptions,
    CallOptions,
    Forward,
    Gradients,
    TypedAs,
)
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.small_graphs import backward_flow
from graphconv.kernels.common.target import Target
from graphconv.problem import options as checks
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.options import Activation
from graphconv.problem.problem import Problem
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.threads.waiting import checkpoint

_NOT_GEOMETRY = PlanOptions.__optional_keys__ | {"out"}
_OPERANDS = {
    "forward": ("x", "w", "bias"),
    "backward_data": ("dy", "w"),
    "backward_weights": ("x", "dy"),
}


@TypedAs[Forward[Awaited[HostArray], Awaited[Array], Awaited[Any]]]()
@lists_options()
async def forward(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    **options: Unpack[CallOptions],
) -> Any:
    """y: the cross-correlation of x with w, plus `bias`, through `activation`, such as "relu"."""
    operands = [x, w] if bias is None else [x, w, bias]
    return await _convolve("forward", operands, activation, options)


@TypedAs[BackwardData[Awaited[HostArray], Awaited[Array], Awaited[Any]]]()
@lists_options()
async def backward_data(
    dy: Any, w: Any, input_shape: Sequence[int], **options: Unpack[CallOptions]
) -> Any:
    """dx: the gradient for an input of `input_shape`. dy is the one before any activation."""
    return await _convolve("backward_data", [dy, w], input_shape, options)


@TypedAs[BackwardWeights[Awaited[HostArray], Awaited[Array], Awaited[Any]]]()
@lists_options()
async def backward_weights(
    x: Any, dy: Any, weight_shape: Sequence[int], **options: Unpack[CallOptions]
) -> Any:
    """dw: the gradient for weights of `weight_shape`."""
    return await _convolve("backward_weights", [x, dy], weight_shape, options)


@TypedAs[BackwardBias[Awaited[HostArray], Awaited[Array], Awaited[Any]]]()
@lists_options()
async def backward_bias(dy: Any, **options: Unpack[BiasCallOptions]) -> Any:
    """db: the sum of dy over all but its channels."""
    out, runtime = options.pop("out", None), options.pop("runtime", None)
    operands, given = [dy], {} if out is None else {"db": out}
    plan, key = look_up("backward_bias", ("dy",), operands, (options,), runtime, given.values())
    if plan is None:
        check_keywords("backward_bias", options, BiasCallOptions.__optional_keys__)
        inputs = {"dy": (dy := as_array("dy", operands[0]))}
        shape = checks.tensor_shape("dy's shape", dy.shape, batched=True)
        dtype = checks.element_type(dy.dtype)
        order = checks.layout_triple(options.get("layout", "NCHW"))[2]
        results = {"db": (checks.channels_first(shape, order)[1:2], dtype)}
        outs = check_arrays(inputs, {"dy": (shape, dtype)}, given, results)
        state = await _enter(runtime, inputs, outs)
        check_results_fit(state, results, outs)
        shortcuts = shortcuts_for(state, (options,))
        plan = await bias_gradient_plan(state, shape, dtype, order)
        shortcuts[key] = plan, ()
    results = await plan._run(operands, plan._checked_outs(operands, given) if given else None)
    return results["db"] if out is None else out


@TypedAs[
    Backward[Awaited[Gradients[HostArray]], Awaited[Gradients[Array]], Awaited[Gradients[Any]]]
]()
@lists_options()
async def backward(
    x: Any,
    w: Any,
    dy: Any,
    *,
    needs: Sequence[bool] = (True, True, True),
    **options: Unpack[CallOptions],
) -> tuple[Any, Any, Any]:
    """(dx, dw, db), from one graph with one workspace. Those that `needs` leaves out are None."""
    out, runtime = options.pop("out", None), options.pop("runtime", None)
    operands, names = [x, w, dy], ("x", "w", "dy")
    wanted, given = _wanted_gradients(needs, out)
    plan, key = look_up("backward", names, operands, (wanted, options), runtime, given.values())
    if plan is None:
        inputs = {name: as_array(name, array) for name, array in zip(names, operands, strict=True)}
        plan = await _backward_plan(inputs, wanted, given, options, runtime, key)
    outs = plan._checked_outs(operands, given) if given else None
    gradients = await plan._run(operands, outs) | given
    return gradients.get("dx"), gradients.get("dw"), gradients.get("db")


async def _backward_plan(
    inputs: Arrays,
    wanted: tuple[str, ...],
    given: Mapping[str, Any],
    options: CallOptions,
    runtime: Runtime | None,
    key: Hashable,
) -> Plan:
    check_keywords("backward", options, CallOptions.__optional_keys__)
    x, w = inputs["x"], inputs["w"]
    data, weights = (
        Problem(direction, x.shape, w.shape, native(x.dtype), **_geometry(options))
        for direction in ("backward_data", "backward_weights")
    )
    operands = {"x": weights.operands["x"], "w": data.operands["w"], "dy": data.operands["dy"]}
    (shape, dtype), order = operands["dy"], data.layout[2]
    bias = (checks.channels_first(shape, order)[1:2], dtype)
    results = {"dx": data.result[1:], "dw": weights.result[1:], "db": bias}
    outs = check_arrays(inputs, operands, given, results)
    problems = [problem for problem in (data, weights) if problem.result[0] in wanted]
    for problem in problems:
        log_problem(problem)
    state = await _enter(runtime, inputs, outs)
    check_results_fit(state, {name: results[name] for name in wanted}, outs)
    selection, shortcuts = selection_of(options), shortcuts_for(state, (options,))

    def lower(target: Target) -> PlanData:
        title = f"backward ({', '.join(wanted)}) {operands['x'][0]} * {operands['w'][0]} {dtype}"
        return small_plan_data(title, backward_flow(data, wanted), target, selection)

    plan = await cached_plan(state, (data, wanted, selection_key(selection)), lower)
    shortcuts[key] = plan, problems
    return plan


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


def _convolve(
    direction: str, operands: list[Any], argument: Any, options: CallOptions
) -> Coroutine[Any, Any, Any]:
    """`argument` is the activation, or the result's shape.

    It is no coroutine itself, since each of those is resumed at every turn of the loop.
    """
    out, runtime = options.pop("out", None), options.pop("runtime", None)
    names = _OPERANDS[direction]
    plan, key = look_up(direction, names, operands, (argument, options), runtime, (out,))
    if plan is None:
        inputs = {name: as_array(name, array) for name, array in zip(names, operands, strict=False)}
        problem = _problem(direction, inputs, argument, options)
        return _plan_and_convolve(problem, inputs, out, runtime, (argument, options), key)
    if out is None:
        return plan._run(operands, None, plan._data.result)
    return plan(*operands, out=out)


async def _plan_and_convolve(
    problem: Problem,
    inputs: Arrays,
    out: Any,
    runtime: Runtime | None,
    arguments: tuple[Any, CallOptions],
    key: Hashable,
) -> Any:
    name = problem.result[0]
    results = {name: problem.result[1:]}
    outs = check_arrays(inputs, problem.operands, {} if out is None else {name: out}, results)
    log_problem(problem)
    state, selection = await _enter(runtime, inputs, outs), selection_of(arguments[1])
    if needs_slices(state, problem, {**inputs, **outs}):
        whole = await convolve_in_slices(state, problem, inputs, outs.get(name), selection)
        return whole if out is None else out
    check_results_fit(state, results, outs)
    shortcuts = shortcuts_for(state, arguments)
    plan = await problem_plan(state, problem, selection)
    shortcuts[key] = plan, (problem,)
    return await plan(**inputs, out=out)


def _problem(direction: str, inputs: Arrays, argument: Any, options: CallOptions) -> Problem:
    check_keywords(direction, options, CallOptions.__optional_keys__)
    geometry, dtype = _geometry(options), native(next(iter(inputs.values())).dtype)
    if direction == "forward":
        geometry |= {"bias": "bias" in inputs, "activation": argument}
    input_shape, weight_shape = (inputs[n].shape if n in inputs else argument for n in ("x", "w"))
    return Problem(direction, input_shape, weight_shape, dtype, **geometry)


def _geometry(options: CallOptions) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NOT_GEOMETRY}


async def _enter(runtime: Runtime | None, inputs: Arrays, outs: Arrays) -> RuntimeState:
    context = common_context([*inputs.items(), *outs.items()])
    state = await current_runtime(runtime, context)._ready(context)
    await checkpoint()
    return state
