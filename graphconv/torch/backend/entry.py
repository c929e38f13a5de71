"""What `torch.compile(model, backend="graphconv")` calls, with each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from graphconv.errors import ProblemError
from graphconv.problem.options import flag, shown
from graphconv.selection.request import checked_allow

_LEAST_PYTORCH = "2.11"
_OPTIONS = ("allow", "freezing")


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if torch.__version__ < _LEAST_PYTORCH:  # which PyTorch compares as versions
        raise ProblemError(
            f"the graphconv back end needs PyTorch {_LEAST_PYTORCH} or later, and this is "
            f"{torch.__version__}; upgrade it, or use graphconv.torch.convert"
        )
    options = options or {}
    if unknown := [*(name for name in options if name not in _OPTIONS), *["mode"] * bool(mode)]:
        raise ProblemError(
            f"the graphconv back end takes no {shown(unknown[0])}; "
            f"its options are {' and '.join(_OPTIONS)}"
        )
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise ProblemError(
                f"a tensor of the model is on {tensor.device}; keep the model and its inputs on "
                "the CPU, from where graphconv moves them to its own device"
            )
    from graphconv.torch.backend.capture import captured  # needs that version

    allow = tuple(sorted(checked_allow(options.get("allow", ()))))
    return captured(module, inputs, allow, flag("freezing", options.get("freezing", False)))
