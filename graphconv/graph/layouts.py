"""Runs operations channels-last where that is faster, between transposes that later cancel."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from graphconv.graph.dataflow import (
    TWIN_SUFFIX,
    BiasGradient,
    Concat,
    Convolve,
    Dataflow,
    GraphTensor,
    Operation,
    Pool,
    Transpose,
    UserKernel,
)
from graphconv.kernels.common.strided import memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.problem.options import Shape, in_layout
from graphconv.problem.problem import Problem
from graphconv.selection.solution import Solution, SolverChoice

Estimate: TypeAlias = Callable[[Problem, SolverChoice, frozenset[str]], float]
"""A problem's time, given the solver and the opt-ins."""

_ROLES = {"forward": "xwy", "backward_data": "ywx", "backward_weights": "xyw"}
"""Of the two operands and the result. A gradient has its tensor's role."""
_TRANSPOSE_EFFICIENCY = 0.7


def move_channels_last(flow: Dataflow, estimate: Estimate, target: Target) -> Dataflow:
    """A convolution moves if its estimate says so. Other operations follow their inputs."""
    mover = _Mover(flow, estimate, target)
    for operation in flow.operations:
        mover.add(operation)
    return flow.with_operations(mover.operations)


def _last(shape: Shape) -> Shape:
    return in_layout(shape, "NHWC")


class _Mover:
    def __init__(self, flow: Dataflow, estimate: Estimate, target: Target) -> None:
        self.operations: list[Operation] = []
        self._estimate, self._target = estimate, target
        self._readers, self._fixed = flow.readers(), flow.fixed_values()
        self._twinned: set[GraphTensor] = set()
        """The values that are computed channels-last."""
        self._decided: dict[Hashable, str] = {}
        self._problems: dict[tuple[Problem, str], Problem] = {}

    def add(self, operation: Operation) -> None:
        if isinstance(operation, Convolve):
            self._add_convolution(operation)
        elif (
            isinstance(operation, UserKernel)
            or self._twinned.isdisjoint(operation.inputs)
            or (isinstance(operation, Pool | BiasGradient) and operation.layout == "NHWC")
        ):
            self.operations.append(operation)
        elif isinstance(operation, BiasGradient):
            self._move(operation, [True], False, layout="NHWC")
        else:
            self._follow(operation)

    def _follow(self, operation: Operation) -> None:
        rank = len(operation.result.shape)
        changes: dict[str, Any] = {}
        if isinstance(operation, Pool):
            changes = {"layout": "NHWC"}
        elif isinstance(operation, Concat):
            changes = {"axis": _last(tuple(range(rank))).index(operation.axis)}
        if all(len(value.shape) == rank for value in self._twinned.intersection(operation.inputs)):
            self._move(operation, [True] * len(operation.inputs), True, **changes)
        else:
            self.operations.append(operation)

    def _add_convolution(self, operation: Convolve) -> None:
        problem = operation.problem
        first, second, result = tuple(_ROLES[problem.direction])
        roles = first + second + "b" * problem.bias + result * (operation.addend is not None)
        # A fixed value is there in either layout at no cost.
        stored = tuple(None if v in self._fixed else v in self._twinned for v in operation.inputs)
        flows_on = any(not isinstance(r, UserKernel) for r in self._readers[operation.result])
        key = problem, operation.solver, operation.allow, stored, flows_on
        if key not in self._decided:
            self._decided[key] = self._roles_to_move(operation, roles, stored, flows_on)
        moved = self._decided[key]
        flags = [role in moved for role in roles]
        self._move(operation, flags, result in moved, problem=self._moved(problem, moved))

    def _roles_to_move(
        self, operation: Convolve, roles: str, stored: tuple[bool | None, ...], flows_on: bool
    ) -> str:
        """`stored`: whether each input is channels-last. `flows_on`: whether the result can be."""
        problem, result = operation.problem, _ROLES[operation.problem.direction][2]
        movable = "".join(
            r for r, name in zip("xwy", problem.layout, strict=True) if name == "NCHW"
        )
        free = {role for role, last in zip(roles, stored, strict=True) if last is not False}
        some = "".join(role for role in movable if role in free or (role == result and flows_on))

        def core_s(moved: str) -> float:
            return self._estimate(self._moved(problem, moved), operation.solver, operation.allow)

        def transposed(moved: str) -> Iterator[GraphTensor]:
            for role, last, value in zip(roles, stored, operation.inputs, strict=True):
                if role in movable and last is not None and (role in moved) != last:
                    yield value
            if flows_on:  # Its readers are likely to want what suits this one.
                suits = result in moved or core_s("") <= core_s(movable)
            else:
                suits = result not in moved
            if result in movable and not suits:
                yield operation.result

        # With nothing to gain from its neighbours, the solver knows best what to transpose.
        if not some or isinstance(operation.solver, Solution) or math.isinf(core_s("")):
            return ""
        return min(
            (movable, some, ""),
            key=lambda moved: core_s(moved) + sum(map(self._transpose_s, transposed(moved))),
        )

    def _moved(self, problem: Problem, roles: str) -> Problem:
        """`problem` with the tensors of `roles` channels-last."""
        if (problem, roles) not in self._problems:
            x, w = problem.input_shape, problem.weight_shape
            layouts = zip("xwy", problem.layout, strict=True)
            layout: Any = tuple("NHWC" if role in roles else name for role, name in layouts)
            self._problems[problem, roles] = replace(
                problem,
                input_shape=_last(x) if "x" in roles else x,
                weight_shape=_last(w) if "w" in roles else w,
                layout=layout,
            )
        return self._problems[problem, roles]

    def _transpose_s(self, value: GraphTensor) -> float:
        target = self._target
        return target.launch_s + memory_time_s(2 * value.nbytes, target, _TRANSPOSE_EFFICIENCY)

    def _move(self, operation: Operation, flags: list[bool], result: bool, **changes: Any) -> None:
        """Add `operation` on the transposes of the inputs that `flags` marks, and of its result."""
        inputs, declared = list(operation.inputs), operation.result
        rank = max(len(value.shape) for value in inputs)
        for index, value in itertools.compress(enumerate(operation.inputs), flags):
            shape = _last((1,) * (rank - len(value.shape)) + value.shape)
            inputs[index] = GraphTensor(f"{operation.name}.input{index}", shape, value.dtype)
            name = f"{operation.name}.transpose_input{index}"
            self.operations.append(Transpose(name, (value,), (inputs[index],), True))
        stored = declared
        if result:
            stored = GraphTensor(declared.name + TWIN_SUFFIX, _last(declared.shape), declared.dtype)
        moved = replace(operation, inputs=tuple(inputs), outputs=(stored,), **changes)
        self.operations.append(moved)
        if result:
            name = f"{operation.name}.transpose_result"
            self.operations.append(Transpose(name, (stored,), (declared,), False))
            self._twinned.add(declared)
