"""Many operations, planned and run as one."""

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack

from pyopencl.array import Array

from graphconv.api.arrays import as_array
from graphconv.api.current import current_runtime
from graphconv.errors import ProblemError
from graphconv.graph import checks
from graphconv.graph import dataflow as ops
from graphconv.graph.dataflow import GraphTensor
from graphconv.graph.draft import Draft
from graphconv.problem.keywords import check_keywords
from graphconv.problem.options import Layout, Padding, PerAxis, layout_triple, single_layout
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import Program
from graphconv.scheduler.threads.waiting import run_blocking
from graphconv.selection.solution import Solution
from graphconv.solvers.bias_gradient import gradient_tensors


class OperationOptions(TypedDict, total=False):
    """As for the convolution functions."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    transposed: bool
    output_padding: PerAxis
    layout: Layout
    allow: str | Iterable[str]
    solver: str | Solution | None
    name: str | None


_PLACES = {
    "workspace_limit": "graphconv.plan",
    "runtime": "graphconv.plan",
    "out": "the plan when you call it",
}


class Graph:
    """Operations on tensors of fixed shapes. Nothing runs until `graphconv.plan(graph)` is called.

    Each method returns a tensor with `.shape` and `.dtype`, to pass to further operations or to
    `output`. `name` labels an operation and its result in dumps, profiles and debug reports.
    """

    def __init__(self) -> None:
        self._draft = Draft()

    def __repr__(self) -> str:
        return f"<graphconv.Graph: {self._draft.summary()}>"

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> GraphTensor:
        """An array that each call of the plan passes as `name`."""
        kind = checks.any_shape("shape", shape), checks.any_dtype("dtype", dtype)
        return self._draft.add_input(name, *kind)

    def constant(self, array: Any, *, name: str | None = None) -> GraphTensor:
        """A snapshot of `array`, which a plan uploads and rearranges once."""
        array = as_array("array", array)
        shape = checks.any_shape("array's shape", array.shape)
        dtype = checks.any_dtype("array's type", array.dtype)
        if isinstance(array, Array):
            array = run_blocking(current_runtime(None, array.context).to_host(array))
        data = array.astype(dtype, copy=False).tobytes()
        return self._draft.add_constant(name, shape, dtype, data)

    def output(self, name: str, tensor: GraphTensor) -> None:
        """Make `tensor` the result that the plan returns as `name`."""
        self._draft.add_output(name, tensor)

    def forward(
        self,
        x: GraphTensor,
        w: GraphTensor,
        bias: GraphTensor | None = None,
        *,
        activation: str | None = None,
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.forward`."""
        operands = self._own(x=x, w=w, **({} if bias is None else {"bias": bias}))
        fused = {"bias": bias is not None, "activation": activation}
        return self._convolve("forward", x.shape, w.shape, operands, options, **fused)

    def backward_data(
        self,
        dy: GraphTensor,
        w: GraphTensor,
        input_shape: Sequence[int],
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.backward_data`."""
        operands = self._own(dy=dy, w=w)
        return self._convolve("backward_data", input_shape, w.shape, operands, options)

    def backward_weights(
        self,
        x: GraphTensor,
        dy: GraphTensor,
        weight_shape: Sequence[int],
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.backward_weights`."""
        operands = self._own(x=x, dy=dy)
        return self._convolve("backward_weights", x.shape, weight_shape, operands, options)

    def backward_bias(
        self, dy: GraphTensor, *, layout: Layout = "NCHW", name: str | None = None
    ) -> GraphTensor:
        """As `graphconv.backward_bias`."""
        dy, order = self._draft.own("dy", dy), layout_triple(layout)[2]
        _, db = gradient_tensors(dy.shape, dy.dtype, order)
        name = self._draft.fresh_name(name, "backward_bias")
        return self._draft.apply(ops.BiasGradient, name, [dy], db.shape, db.dtype, order)

    def add(self, a: GraphTensor, b: GraphTensor, *, name: str | None = None) -> GraphTensor:
        """a + b, broadcast as in NumPy."""
        name = self._check("add", name, a=a, b=b)
        return self._draft.apply(ops.Add, name, [a, b], checks.broadcast_shape(a, b), a.dtype)

    def relu(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        """x, with zero for what is negative. NaN stays."""
        return self._draft.apply(ops.Relu, self._check("relu", name, x=x), [x], x.shape, x.dtype)

    def relu_backward(
        self, dy: GraphTensor, y: GraphTensor, *, name: str | None = None
    ) -> GraphTensor:
        """dy, with zero where the ReLU's result y is not above zero. A NaN in y passes dy."""
        name = self._check("relu_backward", name, dy=dy, y=y)
        checks.check_shape("relu_backward", "y", y, dy.shape)
        return self._draft.apply(ops.ReluBackward, name, [dy, y], dy.shape, dy.dtype)

    def cast(self, x: GraphTensor, dtype: Any, *, name: str | None = None) -> GraphTensor:
        """x in another type: rounded to the nearest float, or towards zero to an integer."""
        name, dtype = self._check("cast", name, x=x), checks.any_dtype("dtype", dtype)
        checks.check_computable("cast", "dtype", dtype)
        return self._draft.apply(ops.Cast, name, [x], x.shape, dtype)

    def concat(
        self, tensors: Sequence[GraphTensor], axis: int, *, name: str | None = None
    ) -> GraphTensor:
        """The tensors one after another along `axis`."""
        pieces = checks.entries("tensors", tensors, "this graph's tensors")
        if not pieces:
            raise ProblemError("tensors is empty; give concat at least one")
        name = self._check("concat", name, **{f"tensors[{i}]": t for i, t in enumerate(pieces)})
        axis, shape = checks.concatenated(pieces, axis)
        return self._draft.apply(ops.Concat, name, pieces, shape, pieces[0].dtype, axis)

    def max_pool(
        self,
        x: GraphTensor,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        layout: str = "NCHW",
        name: str | None = None,
    ) -> GraphTensor:
        """The largest cell of each window, or NaN if it holds one. `stride` defaults to `size`."""
        return self._pool(x, size, stride, padding, layout, name, average=False)

    def average_pool(
        self,
        x: GraphTensor,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        layout: str = "NCHW",
        name: str | None = None,
    ) -> GraphTensor:
        """The mean of each window, with padding as zeros. `stride` defaults to `size`."""
        return self._pool(x, size, stride, padding, layout, name, average=True)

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
        draft, function = self._draft, checks.text("function", function)
        flags = (*checks.build_options(options), "-cl-kernel-arg-info")  # for `check_signature`
        program = Program(checks.text("source", source), options=flags)
        given = checks.entries("inputs", inputs, "this graph's tensors")
        read = tuple(draft.own(f"inputs[{i}]", value) for i, value in enumerate(given))
        name, kinds = draft.fresh_name(name, function), checks.output_kinds(outputs)
        names = [name] if len(kinds) == 1 else [f"{name}.{i}" for i in range(len(kinds))]
        written = tuple(GraphTensor(n, *kind) for n, kind in zip(names, kinds, strict=True))
        sizes = checks.launch_sizes(global_size, local_size, written)
        launch = (*sizes, checks.scalar_values(scalars))
        return draft.add(ops.UserKernel(name, read, written, program, function, *launch))

    def _own(self, **tensors: object) -> dict[str, GraphTensor]:
        return {role: self._draft.own(role, value) for role, value in tensors.items()}

    def _check(self, operation: str, name: str | None, /, **tensors: object) -> str:
        """Check that `tensors` share a type that kernels take. Returns the operation's name."""
        (role, first), *others = self._own(**tensors).items()
        checks.check_computable(operation, role, first.dtype)
        for role, other in others:
            checks.check_dtype(operation, role, other, first.dtype)
        return self._draft.fresh_name(name, operation)

    def _convolve(
        self,
        direction: str,
        input_shape: Any,
        weight_shape: Any,
        operands: dict[str, GraphTensor],
        options: OperationOptions,
        **fused: Any,
    ) -> GraphTensor:
        for option in _PLACES.keys() & options.keys():
            raise ProblemError(f"Graph.{direction} takes no {option}; pass it to {_PLACES[option]}")
        check_keywords(f"Graph.{direction}", options, OperationOptions.__optional_keys__)
        geometry: dict[str, Any] = {**options, **fused}
        name, solver, allow = (geometry.pop(key, None) for key in ("name", "solver", "allow"))
        dtype = next(iter(operands.values())).dtype
        problem = Problem(direction, input_shape, weight_shape, dtype, **geometry)
        return self._draft.convolve(problem, operands, name, solver, allow)

    def _pool(
        self,
        x: GraphTensor,
        size: PerAxis,
        stride: PerAxis | None,
        padding: PerAxis,
        layout: str,
        name: str | None,
        *,
        average: bool,
    ) -> GraphTensor:
        name = self._check("average_pool" if average else "max_pool", name, x=x)
        if average and x.dtype.kind == "i":
            raise ProblemError(
                f"x is {x.dtype}, but average_pool takes floats; cast it with graph.cast"
            )
        layout = single_layout(layout)
        windows, shape = checks.pool_windows(x.shape, size, stride, padding, layout)
        return self._draft.apply(ops.Pool, name, [x], shape, x.dtype, average, windows, layout)
