"""A `Model` whose graphs come from an ONNX file."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from pyopencl.array import Array as DeviceArray

from graphconv.api.arrays import ArrayLike, HostLike, as_array, common_context, native
from graphconv.api.current import current_runtime
from graphconv.api.graphs.graph import Graph
from graphconv.api.graphs.model import Kinds, Model, kind_of
from graphconv.api.planning import graph_plan
from graphconv.api.plans import Plan
from graphconv.api.runtime import Runtime
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphconv.onnx.builder import Builder, IndexCheck
from graphconv.onnx.checked_plan import FARTHEST_INDICES, CheckedPlan
from graphconv.onnx.files import Source, parse
from graphconv.onnx.folding import MOST_CELLS
from graphconv.onnx.network import Network, Node
from graphconv.onnx.patterns import with_whole_operators
from graphconv.onnx.reading import read_network
from graphconv.onnx.translation import host_inputs, translate
from graphconv.problem.options import Allow, is_sequence, shown
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.host_copy import HostArray


def load(
    model: Source,
    dtype: Any = None,
    *,
    allow: Allow = (),
    workspace_limit: int | None = None,
    runtime: Runtime | None = None,
    name: str | None = None,
    max_plans: int = 32,
) -> "OnnxModel":
    """The model in a file, in bytes or in a ModelProto. The keywords are those of `Model`.

    `dtype` may be "float16" or "bfloat16", to run in that type what the file has in float32.
    """
    float_type = FLOAT32 if dtype is None else checks.any_dtype("dtype", dtype)
    if float_type not in (FLOAT32, FLOAT16, BFLOAT16):
        raise ProblemError(f"dtype is {shown(dtype)}; use 'float32', 'float16' or 'bfloat16'")
    proto, path = parse(model)
    return OnnxModel(
        with_whole_operators(read_network(proto, path)),
        float_type,
        allow=allow,
        workspace_limit=workspace_limit,
        runtime=runtime,
        name=path.name if name is None and path else name,
        max_plans=max_plans,
    )


@dataclass(frozen=True)
class _Contents:
    """In a plan's key, takes the place of the type of an input that is read on the host."""

    dtype: DType
    data: bytes


class OnnxModel(Model):
    """What `load` returns. Await it with the inputs, in order or by the file's names."""

    def __init__(self, network: Network, float_type: DType, **options: Any) -> None:
        super().__init__(lambda graph: None, **options)
        self._network, self._float_type = network, float_type
        self.inputs, self.outputs = tuple(network.inputs), tuple(network.outputs)
        self.declared = network.inputs
        """For each input, the file's `.dtype` and `.shape`, in which a string is a free size."""
        self.host_inputs = host_inputs(network)
        """Those whose values decide a shape. Each new set of their values gets a plan."""

    @overload
    async def __call__(
        self, /, *operands: HostLike, out: None = None, **named: HostLike
    ) -> dict[str, HostArray]: ...
    @overload
    async def __call__(
        self, /, *operands: DeviceArray, out: None = None, **named: DeviceArray
    ) -> dict[str, DeviceArray]: ...
    @overload
    async def __call__(
        self, /, *operands: ArrayLike, out: Any = None, **named: ArrayLike
    ) -> dict[str, Any]: ...
    async def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the inputs. Returns a dict of the outputs, for which `out` may have arrays."""
        if not self.host_inputs:
            return await super().__call__(*operands, out=out, **named)
        arrays = {name: as_array(name, v) for name, v in self._named(operands, named).items()}
        context = common_context([*arrays.items(), *(out.items() if isinstance(out, dict) else ())])
        for name in self.host_inputs:
            if isinstance(array := arrays[name], DeviceArray):
                arrays[name] = await current_runtime(self._runtime, context).to_host(array)
        plan = await self._plan(self._kinds((), arrays), context)
        return await plan(*(v for k, v in arrays.items() if k not in self.host_inputs), out=out)

    def _named(self, operands: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(zip(self.inputs, operands, strict=False))
        found.update((name, named[name]) for name in self.inputs[len(found) :] if name in named)
        if len(found) == len(self.inputs) == len(operands) + len(named):
            return found
        faults = [f"got {len(operands)} in order"] * (len(operands) > len(self.inputs))
        faults += [f"{name!r} is not one of them" for name in named if name not in self.inputs]
        faults += [f"{n!r} is given twice" for n in self.inputs[: len(operands)] if n in named]
        faults += [f"{name!r} is missing" for name in self.inputs if name not in found]
        raise ProblemError(f"this model takes the inputs {[*self.inputs]}; {'; '.join(faults)}")

    def _kinds(self, shapes: Sequence[Any], named: Mapping[str, Any]) -> Kinds:
        kinds: list[Any] = []
        for name, given in self._named(shapes, named).items():
            if name in self.host_inputs:
                kinds.append((name, *_contents(name, given)))
            else:
                kinds.append((name, *kind_of(name, given, self.declared[name].dtype)))
        return tuple(kinds)

    def _make(self, state: RuntimeState, kinds: Kinds, settings: Sequence[Hashable]) -> Plan:
        graph, index_checks = self._translated(kinds)
        plan = graph_plan(state, graph._flow(), self._selection)
        return CheckedPlan(plan, index_checks) if index_checks else plan

    def _graph(self, kinds: Kinds, *settings: Any) -> Graph:
        return self._translated(kinds)[0]

    def _translated(self, kinds: Sequence[Any]) -> tuple[Graph, list[IndexCheck]]:
        network, graph = self._network, Graph(self.name)
        builder = Builder(graph, self._float_type, network.constants, self.inputs)
        values: dict[str, Any] = dict(network.constants)
        for name, shape, dtype in kinds:
            if isinstance(dtype, _Contents):
                self.declared[name].check(name, shape, dtype.dtype)
                values[name] = np.frombuffer(dtype.data, dtype.dtype).reshape(shape)
                continue
            self.declared[name].check(name, shape, dtype)
            # A Graph keeps these names for itself.
            label = builder.fresh_name(f"{name}_") if name in ("out", *self.outputs) else name
            builder.node = Node(name, "Cast", 0, (), (), {})
            values[name] = builder.tensor(graph.input(label, shape, dtype), self._float_type)
        results = translate(builder, network.body, values)
        graph._aliases = {name: v for name, v in values.items() if isinstance(v, GraphTensor)}
        for (name, declared), value in zip(network.outputs.items(), results, strict=True):
            builder.node = Node(name, "Cast", 0, (), (), {})
            is_declared = declared is not None and builder.precision.is_float32(declared)
            graph.output(name, builder.tensor(value, declared if is_declared else FLOAT32))
        if builder.index_checks:
            farthest = builder.concat([check.farthest for check in builder.index_checks], 0)
            graph.output(FARTHEST_INDICES, builder.tensor(farthest))
        return graph, builder.index_checks


def _contents(name: str, given: Any) -> tuple[tuple[int, ...], _Contents]:
    reason = f"the values of input {name!r} decide a shape"
    array = None if is_sequence(given) and not hasattr(given, "dtype") else as_array(name, given)
    if not isinstance(array, np.ndarray):
        raise ProblemError(f"{reason}, so pass a NumPy array that holds them")
    if array.size > MOST_CELLS:
        raise ProblemError(
            f"{reason}, so it may have up to {MOST_CELLS} cells, not {array.size}; "
            "shapes that depend on a network's results are not supported"
        )
    dtype = checks.any_dtype(f"the type of input {name!r}", native(array.dtype))
    return array.shape, _Contents(dtype, array.astype(dtype).tobytes())
