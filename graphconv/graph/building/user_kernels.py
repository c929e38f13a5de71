"""The method that adds a user's own OpenCL kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import GraphCore
from graphconv.graph.operations.user_kernel import UserKernel
from graphconv.graph.tensor import GraphTensor
from graphconv.problem.options import PerAxis, Shape, integer, is_sequence, shown
from graphconv.scheduler.plan.tasks import DType, Program


class UserKernels(GraphCore):
    def kernel(
        self,
        source: str,
        function: str,
        *,
        inputs: Sequence[GraphTensor] = (),
        outputs: Sequence[tuple[Sequence[int], Any]],
        global_size: PerAxis,
        local_size: PerAxis | None = None,
        scalars: Sequence[Any] = (),
        options: str | Sequence[str] = (),
        name: str | None = None,
    ) -> tuple[GraphTensor, ...]:
        """A node that runs the OpenCL kernel `function` of `source`, built with `options`.

        Its arguments are the inputs, an array for each (shape, dtype) of `outputs`, and the NumPy
        `scalars`. It must not write to an input, and must not count on what an output holds.
        """
        with self._step(name, function := checks.text("function", function)) as step:
            flags = (*_build_options(options), "-cl-kernel-arg-info")  # to check the arguments
            program = Program(checks.text("source", source), options=flags)
            given = checks.entries("inputs", inputs, "this graph's tensors")
            read = tuple(step.own(f"inputs[{i}]", value) for i, value in enumerate(given))
            kinds = _output_kinds(outputs)
            names = [f"{step.name}.{i}" for i in range(len(kinds))] if kinds[1:] else [step.name]
            written = tuple(GraphTensor(n, *kind) for n, kind in zip(names, kinds, strict=True))
            launch = (*_launch_sizes(global_size, local_size, written), _scalar_values(scalars))
            step.add(UserKernel(step.name, read, written, program, function, *launch))
            return tuple(step.result(value, value.name) for value in written)


def _launch_sizes(
    global_size: Any, local_size: Any, outputs: Sequence[GraphTensor]
) -> tuple[Shape, Shape | None]:
    def sizes(name: str, value: Any, least: int) -> Shape:
        given = value if is_sequence(value) else [value]
        if not 1 <= len(given) <= 3:
            raise ProblemError(f"{name} is {shown(value)}; give one to three sizes")
        return tuple(integer(name, size, least, value) for size in given)

    whole = sizes("global_size", global_size, 0)
    if 0 in whole and (unwritten := [tensor.shape for tensor in outputs if tensor.size]):
        raise ProblemError(
            f"global_size is {whole}, so nothing would write the output of shape {unwritten[0]}; "
            "give sizes from 1, or only empty outputs"
        )
    if local_size is None:
        return whole, None
    group = sizes("local_size", local_size, 1)
    if len(group) != len(whole) or any(n % m for n, m in zip(whole, group, strict=True)):
        raise ProblemError(
            f"local_size {group} does not divide global_size {whole}; "
            "give a divisor for each axis, or None"
        )
    return whole, group


def _output_kinds(outputs: Any) -> list[tuple[Shape, DType]]:
    kinds = []
    for index, entry in enumerate(checks.entries("outputs", outputs, "(shape, dtype) pairs")):
        name = f"outputs[{index}]"
        if not is_sequence(entry) or len(entry) != 2:
            raise ProblemError(f"{name} is {shown(entry)}; give a (shape, dtype) pair")
        kinds.append(
            (
                checks.any_shape(f"{name}'s shape", entry[0]),
                checks.any_dtype(f"{name}'s type", entry[1]),
            )
        )
    if not kinds:
        raise ProblemError("outputs is empty; give a (shape, dtype) pair for each that is written")
    return kinds


def _scalar_values(scalars: Any) -> tuple[np.generic, ...]:
    """Copies, since a struct may be a view of an array."""
    values: list[Any] = []
    for index, value in enumerate(checks.entries("scalars", scalars, "NumPy scalars")):
        sized = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
        if not sized or value.dtype.hasobject or value.dtype.kind in "SU":
            raise ProblemError(
                f"scalars[{index}] is {shown(value)}, whose size in the kernel is unknown; "
                "give a NumPy scalar, such as np.float32(2) or np.int32(2)"
            )
        values.append(np.array(value)[()])
    return tuple(values)


def _build_options(value: Any) -> tuple[str, ...]:
    words = [value] if isinstance(value, str) else checks.entries("options", value, "strings")
    return tuple(checks.text("an entry of options", word) for word in words if word != "")
