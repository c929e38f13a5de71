"""Has AOTAutograd turn a captured graph into a forward and a backward graph of ATen operators."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._prims.rng_prims import run_and_save_rng_state
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphconv.torch.backend.compiled import CompiledGraph
from graphconv.torch.backend.decompositions import decompositions, keep_whole
from graphconv.torch.backend.lowering import Traced, inputs_of


def captured(
    module: GraphModule, inputs: Sequence[Any], allow: tuple[str, ...], freezing: bool
) -> Callable[..., Any]:
    halves: list[Any] = []
    compiled: list[CompiledGraph] = []

    def partition(joint: GraphModule, *arguments: Any, num_fwd_outputs: int, **named: Any) -> Any:
        """Planning a forward pass needs to know what the backward one reads."""
        both = default_partition(joint, *arguments, num_fwd_outputs=num_fwd_outputs, **named)
        _describe_redraws(*both)
        halves[:] = both[1], num_fwd_outputs
        return both

    def forward(graph: GraphModule, _: Any) -> Any:
        meta: Any = TracingContext.get().fw_metadata
        meta.bw_donated_idxs = []  # nothing saved is overwritten, so `retain_graph` always works
        frozen = [
            index
            for index in (meta.static_input_indices if freezing else ())
            if not (info := meta.input_info[index]).mutates_data
            and not (halves and info.requires_grad)
        ]
        traced = Traced(graph, meta.num_mutated_inp_runtime_indices, tuple(frozen), *halves)
        compiled.append(CompiledGraph(traced, allow))
        return _boxed(compiled[-1].forward)

    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=lambda *_: _boxed(compiled[-1].backward),
        partition_fn=partition,
        decompositions=decompositions(),
    )
    keep_whole(module)
    with sdpa_kernel(SDPBackend.MATH):
        return compiler(module, inputs)


def _describe_redraws(forward: GraphModule, backward: GraphModule) -> None:
    """A checkpoint draws its random numbers again, in nodes that PyTorch leaves with no shapes."""
    saves = forward.graph.find_nodes(op="call_function", target=run_and_save_rng_state)
    results = {part: save for save in saves for part in save.users if part.args[1] == 0}
    states = [node for node in forward.graph.output_node().all_input_nodes if node in results]
    inputs = (node for node in inputs_of(backward) if node.name.startswith("rng_state"))
    for state, received in zip(states, inputs, strict=False):
        for drawn in results[state].users.keys() - {state}:
            for again in received.users:
                again.meta["val"] = drawn.meta["val"]


def _boxed(function: Callable[[list[Any]], list[Any]]) -> Any:
    def call(arguments: list[Any]) -> list[Any]:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
