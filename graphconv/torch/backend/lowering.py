"""Builds both passes of a traced graph as one graph of ours, around the work left to PyTorch.

A pass is a list of stages: some steps on the host, and then a plan. An operator that we lack ends
a stage, if it reads that stage's results. So a pass that lacks none is one plan.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from graphconv.errors import ProblemError
from graphconv.graph.tensor import GraphTensor
from graphconv.torch.aten import rule_for
from graphconv.torch.aten.builder import Builder, Kind
from graphconv.torch.aten.table import Unsupported
from graphconv.torch.backend.sizes import SYMBOLIC, Sizes
from graphconv.torch.backend.stages import HostStep, Pass, Slot, Stage, Transfer
from graphconv.torch.tensors import TORCH_TYPES, as_array

BACKWARD = "backward pass"
_PATH_NOISE = ("L", "G", "self", "_modules", "getattr", "fn")
"""Dynamo spells a path as the expression that reached it, such as `L['self']._modules['0']`."""
_DRAWS = """rand randn randint randperm rand_like randn_like randint_like.default uniform
    exponential randint_like.low_dtype normal_functional normal.float_float bernoulli.p"""
"""They read no cells, only a tensor's shape. PyTorch's generator serves them, so its seed holds."""


class Traced(NamedTuple):
    forward: GraphModule
    updates: int = 0
    """Its first outputs, which are the new values of inputs such as running statistics."""
    frozen: tuple[int, ...] = ()
    """The inputs that are declared constant."""
    backward: GraphModule | None = None
    returned: int | None = None
    """The outputs that the caller gets. The others are saved for `backward`."""
    title: str = "forward pass"


@dataclass(eq=False)
class _Value:
    """A node's result, on the device, on the host or on both."""

    node: Node
    device: Any = None
    slot: Slot | None = None
    is_view: bool = False
    """Whether the host makes it from its arguments, so that it aliases what PyTorch expects."""
    is_from_host: bool = False


@dataclass
class Lowered:
    graph: Builder = field(default_factory=Builder)
    passes: list[Pass] = field(default_factory=list)
    missing: dict[str, None] = field(default_factory=dict)
    """The operators that PyTorch runs for lack of a rule."""
    tickets: list[int] = field(default_factory=list)
    """The backward pass's inputs that stand for values on the device."""


def inputs_of(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def lower(traced: Traced, arguments: Sequence[Any], sizes: Sizes, is_shared: bool) -> Lowered:
    """With `is_shared`, the device reads host memory in place."""
    lowered = Lowered()
    forward = _PassLowering(traced.title, traced.forward, lowered, sizes)
    for index in traced.frozen:
        forward.freeze(index, arguments[index])
    outputs = forward.build()
    saved = {}
    if traced.backward is not None:
        wanted = {node.name for node in inputs_of(traced.backward)}
        saved = {v.node.name: v for v in outputs[traced.returned :] if isinstance(v, _Value)}
        saved = {name: value for name, value in saved.items() if name in wanted}
    staying = {value for value in saved.values() if not value.is_from_host}
    count = len(outputs) if traced.returned is None else traced.returned
    given = [Pass.TICKET if i >= count and v in staying else v for i, v in enumerate(outputs)]
    forward.finish(given, shared=traced.updates)
    if traced.backward is not None:
        backward = _PassLowering(BACKWARD, traced.backward, lowered, sizes)
        for place, node in enumerate(inputs_of(traced.backward)):
            if (value := saved.get(node.name)) and value in staying:
                lowered.tickets.append(place)
                backward.values[node] = _Value(node, value.device)
            elif value and staying and not is_shared:
                backward.values[node].device = value.device
        gradients = backward.build()
        backward.finish(gradients, shared=len(gradients))
    return lowered


class _PassLowering:
    def __init__(self, title: str, module: GraphModule, lowered: Lowered, sizes: Sizes) -> None:
        self._module, self._lowered, self._sizes = module, lowered, sizes
        self._graph, self._inputs = lowered.graph, inputs_of(module)
        self._pass = Pass(title, slots=len(self._inputs))
        self._ready: dict[Slot, int] = {}
        """The first stage whose steps can read a slot that a plan fills."""
        self.values: dict[Node, Any] = {}
        for index, node in enumerate(self._inputs):
            traced = node.meta.get("val")
            is_number = isinstance(traced, (*SYMBOLIC, int, float))
            on_host = _Value(node, slot=Slot(index), is_from_host=True)
            self.values[node] = sizes.number(traced) if is_number else on_host
        lowered.passes.append(self._pass)
        self._begin_stage()

    def freeze(self, index: int, tensor: torch.Tensor) -> None:
        if tensor.dtype in TORCH_TYPES.values():
            self.values[self._inputs[index]].device = self._graph.constant(as_array(tensor))

    def build(self) -> list[Any]:
        """Returns the outputs."""
        for node in self._module.graph.nodes:
            self._graph.label = self._graph._layer = _label(node)
            if node.op == "get_attr":
                attribute = partial(operator.attrgetter(str(node.target)), self._module)
                self.values[node] = _Value(node, slot=self._step(attribute), is_from_host=True)
            elif node.op == "call_function":
                self.values[node] = self._call(node)
        (outputs,) = self._module.graph.output_node().args
        return list(map_arg(outputs, self.values.__getitem__))  # type: ignore[arg-type]

    def finish(self, outputs: Sequence[Any], shared: int) -> None:
        """The first `shared` outputs live and die together, so they may share their memory."""
        for index, value in enumerate(outputs):
            self._download(value, is_shared=index < shared)
        flags = [
            (self._fetch(flag, Kind((), flag.dtype, ())), text) for flag, text in self._graph.faults
        ]
        self._graph.faults.clear()
        for flag, text in flags:
            self._step(_raise_if, flag, text)
        self._pass.outputs = [self._on_host(value) for value in outputs]

    def _call(self, node: Node) -> Any:
        traced, target = node.meta.get("val"), node.target
        if isinstance(traced, (*SYMBOLIC, int, float)):
            return self._sizes.number(traced)
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        read = [v for n in node.all_input_nodes if isinstance(v := self.values[n], _Value)]
        is_from_host = all(value.is_from_host for value in read)
        if target is operator.getitem:
            whole, index = read[0], node.args[1]
            if whole.device is None:
                return _Value(node, is_view=True, is_from_host=True)
            part = whole.device[index]
            return _Value(node, part, None, whole.is_view, whole.is_from_host) if part else None
        is_view = isinstance(target, OpOverload) and target.is_view
        try:
            return _Value(node, self._built(node), None, is_view, is_view and is_from_host)
        except (Unsupported, ProblemError, ValueError):
            pass
        drawn = _drawn_like(node)
        computes = traced is not None and not (is_view and is_from_host)
        if computes and drawn is None:
            self._lowered.missing[str(target)] = None
        if isinstance(target, OpOverload) and target._schema.is_mutable:
            self._begin_stage()  # the stage so far must read the old cells
        return _Value(node, slot=self._on_pytorch(node, drawn or ()), is_from_host=True)

    def _built(self, node: Node) -> Any:
        graph, traced, target = self._graph, node.meta.get("val"), node.target
        if (rule := rule_for(target)) is None or not isinstance(target, OpOverload):
            raise Unsupported
        is_list = isinstance(traced, list | tuple)
        each: Any = traced if is_list else [traced]
        kinds = graph.results = [None if t is None else self._sizes.kind(t) for t in each]
        found = [None] * len(kinds)
        if any(kind and kind.size for kind in kinds):
            given = rule(graph, *map_arg(_in_schema_order(target, node), self._on_device))
            found = given if is_list else [given]
        results: list[GraphTensor | None] = []
        for value, kind in zip(found, kinds, strict=True):
            if kind and not kind.size:
                results.append(graph.full(kind.shape, 0, kind.dtype))
            else:
                results.append(kind and value and graph.finish(value, kind))
        return results if is_list else results[0]

    def _on_device(self, node: Node) -> Any:
        if not isinstance(value := self.values[node], _Value):
            return value
        if value.device is None:
            if not isinstance(traced := node.meta.get("val"), torch.Tensor):
                raise Unsupported
            kind, slot = self._sizes.kind(traced), self._on_host(value)
            value.device = self._graph.input(f"{node.name}#{len(self._graph._inputs)}", *kind[:2])
            self._pass.stages[-1].uploads.append(Transfer(value.device, slot, kind))
        return value.device

    def _on_pytorch(self, node: Node, blank: Sequence[Node] = ()) -> Slot:
        """Of the `blank` arguments it needs only the shapes."""
        for argument in node.all_input_nodes:
            if argument not in blank:
                self._download(self.values[argument])

        def given(argument: Node) -> Any:
            if argument not in blank:
                return self._on_host(self.values[argument])
            like = argument.meta["val"]
            sizes = ([*map(self._sizes.number, each)] for each in (like.shape, like.stride()))
            return self._step(torch.empty_strided, *sizes, dtype=like.dtype)

        arguments, named = map_arg((node.args, node.kwargs), given)
        return self._step(node.target, *arguments, **named)  # type: ignore[arg-type]

    def _download(self, value: Any, *, is_shared: bool = False) -> None:
        """Ask the present stage for what the host needs of `value`."""
        if not isinstance(value, _Value) or value.slot:
            return
        if value.is_view:
            for argument in value.node.all_input_nodes:
                self._download(self.values[argument], is_shared=is_shared)
        else:
            kind = self._sizes.kind(value.node.meta["val"])
            value.slot = self._fetch(value.device, kind, is_shared)

    def _fetch(self, tensor: GraphTensor, kind: Kind, is_shared: bool = False) -> Slot:
        slot = self._pass.new_slot()
        self._pass.stages[-1].downloads.append(Transfer(tensor, slot, kind, is_shared))
        self._ready[slot] = len(self._pass.stages)
        return slot

    def _on_host(self, value: Any) -> Any:
        if not isinstance(value, _Value):
            return value
        value.slot = value.slot or self._on_pytorch(value.node)
        return value.slot

    def _step(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Slot:
        step = HostStep(function, arguments, named, self._pass.new_slot())
        if any(self._ready.get(slot) == len(self._pass.stages) for slot in step.reads):
            self._begin_stage()
        self._pass.stages[-1].steps.append(step)
        return step.result

    def _begin_stage(self) -> None:
        self._pass.stages.append(Stage(first_operation=len(self._graph._operations)))


def _label(node: Node) -> str:
    """The path of the module that `node` runs or differentiates, or else the node's own name."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = next(reversed(modules.values()))[0] if modules else ""
    words = [word for word in re.findall(r"\w+", path) if word not in _PATH_NOISE]
    return ".".join(words) or node.name


def _in_schema_order(target: OpOverload, node: Node) -> tuple[Any, ...]:
    rest = target._schema.arguments[len(node.args) :]
    return *node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)


def _drawn_like(node: Node) -> list[Node] | None:
    """If it draws random numbers: the tensor, if any, that gives them their shape.

    Within a checkpoint, the operator is an argument of one that saves or restores the generator.
    """
    parts = [node.target, *node.args]
    for place, part in enumerate(parts[:3]):
        name = str(part).removeprefix("aten.") if isinstance(part, OpOverload) else ""
        if {name, name.partition(".")[0]}.intersection(_DRAWS.split()):
            likes = (like for like in parts[place + 1 :][:1] if isinstance(like, Node))
            return [like for like in likes if isinstance(like.meta.get("val"), torch.Tensor)]
    return None


def _raise_if(flag: torch.Tensor, message: str) -> None:
    if flag:
        raise IndexError(message)
