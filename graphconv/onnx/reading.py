"""Checks a ModelProto and flattens it into a `Network`, with its functions expanded."""

import contextlib
import graphlib
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto
from onnx.checker import ValidationError

from graphconv.errors import ProblemError
from graphconv.graph.building.core import MAX_OPERATIONS
from graphconv.onnx.files import TYPES, array_of, type_name
from graphconv.onnx.network import Array, Block, Declared, Network, Node
from graphconv.onnx.operators import OPERATORS

_OLDEST_OPSET = 7
"""What changed by this one, such as the rule of broadcasting, is not read in its older form."""
_DEEPEST_NESTING = 64
_TYPED_CELLS = 64
"""Type inference gets the values of constants up to this size, which may be axes or shapes."""


@dataclass(frozen=True)
class _Scope:
    """Where a node stands: in the model's graph, in a branch, or in one call of a function."""

    values: MutableMapping[str, str]
    """For each name here, the network's."""
    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


def read_network(model: onnx.ModelProto, path: Path | None) -> Network:
    return _Reader(model, path).network()


class _Reader:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._model, self._path = model, path
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._constants: dict[str, Array] = {}
        self._values: set[str] = set()
        self._count = 0
        self._refused: dict[str, list[str]] = defaultdict(list)
        """For each thing that is not supported, the names of those that use it."""
        self._types: dict[str, TypeProto] = {}
        self._untyped: list[tuple[onnx.defs.OpSchema, NodeProto, Node]] = []

    def network(self) -> Network:
        graph, scope = self._model.graph, _Scope({}, _opsets(self._model.opset_import))
        if (opset := scope.opsets.get("", 0)) > (newest := onnx.defs.onnx_opset_version()):
            raise ProblemError(
                f"the model has opset {opset}, and onnx {onnx.__version__} knows those up to "
                f"{newest}; upgrade that package"
            )
        inputs, weights = {}, {name for name, _ in _initializers(graph)}
        for given in graph.input:
            if given.name not in weights:
                inputs[self._define(given.name, scope)] = self._declared(given)
                self._types[given.name] = given.type
        body = self._block(graph, scope)
        if self._refused:
            uses = (
                f"{what} ({names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
                for what, names in sorted(self._refused.items())
            )
            raise ProblemError(f"the model uses what graphconv does not support: {', '.join(uses)}")
        results = dict(zip((v.name for v in graph.output), body.outputs, strict=True))
        outputs = {v.name: TYPES.get(v.type.tensor_type.elem_type) for v in graph.output}
        return Network(inputs, self._constants, Block(body.nodes, (*results.values(),)), outputs)

    def _declared(self, value: onnx.ValueInfoProto) -> Declared:
        tensor, kind = value.type.tensor_type, value.type.WhichOneof("value")
        if tensor.elem_type not in TYPES:
            found = type_name(tensor.elem_type) if kind == "tensor_type" else kind or "no type"
            self._refused[f"inputs of {found}"].append(value.name)
        sizes = (
            d.dim_value if d.dim_value > 0 else str(d.dim_param or "?") for d in tensor.shape.dim
        )
        shape = tuple(sizes) if tensor.HasField("shape") else None
        return Declared(TYPES.get(tensor.elem_type, np.dtype(object)), shape)

    def _block(self, graph: GraphProto, scope: _Scope) -> Block:
        outputs = [value.name for value in graph.output]
        needed = _in_order(graph.node, outputs)
        read = {*outputs, *(name for node in needed for name in _names_read(node))}
        for name, tensor in _initializers(graph):
            if name in read:
                self._constants[self._define(name, scope)] = self._array(name, tensor)
        nodes = tuple(made for node in needed for made in self._nodes(node, scope))
        return Block(nodes, tuple(_find(name, scope, "an output") for name in outputs))

    def _nodes(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        self._count += 1
        if self._count > MAX_OPERATIONS or scope.depth > _DEEPEST_NESTING:
            raise ProblemError(
                f"the model, with its functions expanded, has over {MAX_OPERATIONS} nodes or "
                f"nests over {_DEEPEST_NESTING} deep, which are the limits"
            )
        _check_text(proto.name, proto.op_type, proto.domain, *(a.name for a in proto.attribute))
        _check_text(*proto.output)
        name = scope.prefix + (proto.name or next(filter(None, proto.output)))
        proto, domain = _bound(proto, scope.arguments), _domain(proto.domain)
        inputs = tuple(value and _find(value, scope, f"node {name!r}") for value in proto.input)
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        opset = scope.opsets.get(domain, 0)
        if function is None and not domain and _is_current(proto.op_type, opset):
            schema = onnx.defs.get_schema(proto.op_type, opset)
            _check(name, proto, schema, opset)
            if proto.op_type in OPERATORS or proto.op_type == "Constant":
                return self._primitive(name, proto, schema, inputs, scope)
            function = self._definition(proto, schema, opset, inputs)
        if function is not None:
            return self._expanded(name, proto, function, inputs, scope)
        title = ".".join(filter(None, (domain, proto.op_type)))
        is_early = not domain and onnx.defs.has(title) and not _is_current(title, opset)
        self._refused[title + f" in opset {opset}" * is_early].append(name)
        for value in filter(None, proto.output):
            self._define(value, scope)
        return []

    def _primitive(
        self,
        name: str,
        proto: NodeProto,
        schema: onnx.defs.OpSchema,
        inputs: tuple[str, ...],
        scope: _Scope,
    ) -> list[Node]:
        given = {a.name: self._attribute(name, a, scope) for a in proto.attribute}
        outputs = tuple(value and self._define(value, scope) for value in proto.output)
        if proto.op_type == "Constant":
            self._constants[outputs[0]] = self._literal(name, given)
            return []
        defaults = {a.name: self._attribute(name, a, scope) for a in _defaults(schema)}
        node = Node(name, proto.op_type, scope.opsets[""], inputs, outputs, defaults | given)
        for fault in OPERATORS[node.operator].faults(node, given):
            self._refused[f"{node.operator} with {fault}"].append(name)
        self._untyped.append((schema, proto, node))
        return [node]

    def _attribute(self, name: str, attribute: AttributeProto, scope: _Scope) -> Any:
        try:
            value = onnx.helper.get_attribute_value(attribute)
        except ValueError:
            value = None
        if value is None:
            raise ProblemError(f"node {name!r} is not valid: {attribute.name} has no value")
        if isinstance(value, GraphProto):
            inner = replace(scope, values=ChainMap({}, scope.values), depth=scope.depth + 1)
            return self._block(value, inner)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._array(name, value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _array(self, name: str, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        number = (tensor if isinstance(tensor, onnx.TensorProto) else tensor.values).data_type
        if number in TYPES:
            return array_of(tensor, self._path)
        self._refused[f"constants of {type_name(number)}"].append(name)
        return np.zeros(0)

    def _literal(self, name: str, attributes: Mapping[str, Any]) -> Array:
        if len(attributes) != 1:
            raise ProblemError(f"node {name!r} is not valid: a Constant takes one value")
        ((kind, value),) = attributes.items()
        if "string" in kind:
            self._refused["constants of string"].append(name)
        elif not isinstance(value, np.ndarray | Block) and kind.startswith("value_"):
            value = np.array(value, np.float32 if "float" in kind else np.int64)
        elif not isinstance(value, np.ndarray):
            raise ProblemError(f"node {name!r} is not valid: {kind} is not a tensor")
        return np.asarray(value)

    def _definition(
        self, proto: NodeProto, schema: Any, opset: int, inputs: Sequence[str]
    ) -> FunctionProto | None:
        """ONNX's own, for an operator that is a function of others."""
        fixed = schema.function_opset_versions
        if not (versions := [*fixed, *schema.context_dependent_function_opset_versions]):
            return None
        version = max((v for v in versions if v <= opset), default=min(versions))
        if version in fixed:
            text = schema.get_function_with_opset_version(version)
        else:
            self._infer_types()
            types = [self._types.get(value, TypeProto()).SerializeToString() for value in inputs]
            text = schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), types
            )
        function = FunctionProto.FromString(text)
        function.attribute_proto.extend(_defaults(schema))
        return function if function.node else None

    def _expanded(
        self,
        name: str,
        call: NodeProto,
        function: FunctionProto,
        inputs: Sequence[str],
        scope: _Scope,
    ) -> list[Node]:
        inner = _Scope(
            dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False)),
            {**scope.opsets, **_opsets(function.opset_import)},
            f"{name}/",
            {a.name: a for a in (*function.attribute_proto, *call.attribute)},
            scope.depth + 1,
        )
        results = {o: r for o, r in zip(call.output, function.output, strict=False) if o}
        needed = _in_order(function.node, [*results.values()])
        nodes = [made for node in needed for made in self._nodes(node, inner)]
        scope.values.update({o: _find(r, inner, f"node {name!r}") for o, r in results.items()})
        return nodes

    def _infer_types(self) -> None:
        """Of the values so far. Only the expansion of some functions needs them."""
        data = {}
        for name, array in self._constants.items():
            if name not in self._types and array.dtype in TYPES.values():
                number = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                self._types[name] = onnx.helper.make_tensor_type_proto(number, array.shape)
        for schema, proto, node in self._untyped:
            renamed = NodeProto(op_type=node.operator, input=node.inputs, output=node.outputs)
            renamed.attribute.extend(proto.attribute)
            for name in self._constants.keys() & node.inputs:
                if self._constants[name].size <= _TYPED_CELLS:
                    data[name] = onnx.numpy_helper.from_array(self._constants[name])
            types = {name: self._types.get(name, TypeProto()) for name in node.inputs}
            known = {name: data[name] for name in node.inputs if name in data}
            with contextlib.suppress(ValidationError, onnx.shape_inference.InferenceError):
                self._types |= onnx.shape_inference.infer_node_outputs(
                    schema, renamed, types, known
                )
        self._untyped.clear()

    def _define(self, name: str, scope: _Scope) -> str:
        _check_text(name)
        unique = f"{scope.prefix}{name}"
        while unique in self._values:
            unique += f"#{len(self._values)}"
        self._values.add(unique)
        scope.values[name] = unique
        return unique


def _find(name: str, scope: _Scope, reader: str) -> str:
    if name not in scope.values:
        raise ProblemError(f"the model is not valid: {reader} needs {name!r}, which nothing makes")
    return scope.values[name]


def _check_text(*names: str | bytes) -> None:
    """The parser gives bytes for a string that it cannot decode."""
    for name in names:
        if isinstance(name, bytes) or "\0" in name:
            raise ProblemError(f"the model is not valid: the name {name!r} is not UTF-8 text")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _is_current(operator: str, opset: int) -> bool:
    return onnx.defs.has(operator, opset) and (
        opset >= _OLDEST_OPSET
        or onnx.defs.get_schema(operator, _OLDEST_OPSET).since_version <= opset
    )


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _initializers(graph: GraphProto) -> list[tuple[str, Any]]:
    dense = [(tensor.name, tensor) for tensor in graph.initializer]
    return [*dense, *((tensor.values.name, tensor) for tensor in graph.sparse_initializer)]


def _defaults(schema: onnx.defs.OpSchema) -> list[AttributeProto]:
    return [a.default_value for a in schema.attributes.values() if a.default_value.name]


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for branch in (a.g for a in node.attribute if a.type == AttributeProto.GRAPH):
        names = {value.name for value in branch.output}.union(*map(_names_read, branch.node))
        yield from sorted(names.difference(*(inner.output for inner in branch.node)))


def _in_order(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Those that the outputs need. Tools that edit models do not always leave them sorted."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    if len(writers) < sum(bool(name) for node in nodes for name in node.output):
        name = next(n for i, node in enumerate(nodes) for n in node.output if writers.get(n, i) > i)
        raise ProblemError(f"the model is not valid: two nodes make {name!r}")
    sources: dict[int, list[int]] = {}
    pending = [writers[name] for name in outputs if name in writers]
    while pending:
        if (index := pending.pop()) not in sources:
            sources[index] = [writers[n] for n in _names_read(nodes[index]) if n in writers]
            pending += sources[index]
    if all(source < index for index, found in sources.items() for source in found):
        return [nodes[index] for index in sorted(sources)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].output[0]
        raise ProblemError(f"the model is not valid: {name!r} depends on itself") from None


def _bound(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function, with the call's attributes in place of its references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _check(name: str, node: NodeProto, schema: onnx.defs.OpSchema, opset: int) -> None:
    """By node, since the checker of whole models refuses many that other runtimes take."""
    nested = (AttributeProto.GRAPH, AttributeProto.TENSOR)  # these are checked as they are read
    if schema.deprecated or node.domain or any(a.type in nested for a in node.attribute):
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(node, context)
    except (ValidationError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise ProblemError(f"node {name!r} ({node.op_type}) is not valid: {reason}") from None
