"""Refuses tracers that record PyTorch's operators, since graphconv's kernels are not among them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from graphconv.errors import ProblemError


def _mode_queries() -> list[Callable[[], object]]:
    """Each gives a tracing mode if it is active. They are private, so any may be missing."""
    queries: list[Callable[[], object]] = []
    for getter, key in (
        ("_C._get_dispatch_mode", "PROXY"),
        ("_C._get_dispatch_mode", "FAKE"),
        ("_ops._get_dispatch_mode_pre_dispatch", "PROXY"),
    ):
        with suppress(Exception):
            query = partial(attrgetter(getter)(torch), getattr(torch._C._TorchDispatchModeKey, key))
            query()
            queries.append(query)
    return queries


_MODE_QUERIES = _mode_queries()
_FAKE_TENSOR = getattr(getattr(torch, "_subclasses", None), "FakeTensor", ())
_is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)


def refuse_tracers(*tensors: Tensor | None) -> None:
    """A tracer would record the result as a constant, and a fake tensor has no memory to read."""
    traced = any(query() is not None for query in _MODE_QUERIES)
    # `torch.jit.trace` keeps the Python call, but the ONNX exporter replaces it by its result.
    traced = traced or (_is_jit_tracing() and torch.onnx.is_in_onnx_export())
    if traced or any(isinstance(tensor, _FAKE_TENSOR) for tensor in tensors):
        raise ProblemError(
            "graphconv.torch was called under torch.export, torch.onnx.export, make_fx or fake "
            "tensors, which cannot record its kernels; export or trace a model that is not "
            "converted, or use torch.compile or torch.fx.symbolic_trace"
        )
