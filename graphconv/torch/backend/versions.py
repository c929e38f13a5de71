"""Tells, without reading its cells, whether PyTorch has changed a frozen tensor."""

from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

_fused_steps: Any = WeakTensorKeyDictionary()


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    _watch_optimizers()
    return 0 if tensor.is_inference() else tensor._version, _fused_steps.get(tensor, 0)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_count_step))  # type: ignore[no-untyped-call]


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer leaves PyTorch's own count of changes as it was."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.grad is not None:
                _fused_steps[parameter] = _fused_steps.get(parameter, 0) + 1
