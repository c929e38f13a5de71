"""Has AOTAutograd turn a captured graph into a forward and a backward graph of ATen operators."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphconv.torch.backend.compiled import CompiledGraph
from graphconv.torch.backend.decompositions import decompositions, keep_whole
from graphconv.torch.backend.lowering import Traced


def captured(
    module: GraphModule, inputs: Sequence[Any], allow: tuple[str, ...], freezing: bool
) -> Callable[..., Any]:
    halves: list[Any] = []
    compiled: list[CompiledGraph] = []

    def partition(joint: GraphModule, *arguments: Any, num_fwd_outputs: int, **named: Any) -> Any:
        """Planning a forward pass needs to know what the backward one reads."""
        both = default_partition(joint, *arguments, num_fwd_outputs=num_fwd_outputs, **named)
        halves[:] = both[1], num_fwd_outputs
        return both

    def forward(graph: GraphModule, _: Any) -> Any:
        meta: Any = TracingContext.get().fw_metadata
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
    # Nothing saved is overwritten, so there is no reason for PyTorch to refuse `retain_graph`.
    with config.patch(donated_buffer=False), sdpa_kernel(SDPBackend.MATH):
        return compiler(module, inputs)


def _boxed(function: Callable[[list[Any]], list[Any]]) -> Any:
    def call(arguments: list[Any]) -> list[Any]:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
