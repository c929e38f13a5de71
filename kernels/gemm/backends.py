"""The GEMM back ends, and which of them a target may use."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import Backend
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import DType

_MODULES = {
    "cpu": "cpu.backend",
    "portable": "gpu.portable",
    "mma": "nvidia.mma",
    "wgmma": "nvidia.wgmma.backend",
    "wgmma_tf32": "nvidia.float32.tf32",
    "wgmma_f32": "nvidia.float32.exact",
    "wgmma_patch": "nvidia.patch.backend",
}


@cache
def _load(name: str) -> Backend[Any]:
    backend: Backend[Any] = import_module(f"{__package__}.{_MODULES[name]}").BACKEND
    return backend


class _Backends(Mapping[str, Backend[Any]]):
    """Imports each back end when it is first asked for, since no device needs them all."""

    def __getitem__(self, name: str) -> Backend[Any]:
        if name not in _MODULES:
            raise KeyError(name)
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


BACKENDS = _Backends()
TENSOR_CORE_CHANNELS = 8
"""Tensor-core kernels load 16-bit channels in multiples of this."""
TF32_CHANNELS = 4
INT8_CHANNELS = 16
_TENSOR_CORES = {
    "wgmma": ((9, 0), (9, 0)),
    "wgmma_tf32": ((9, 0), (9, 0)),
    "wgmma_f32": ((9, 0), (9, 0)),
    "wgmma_patch": ((9, 0), (9, 0)),
    "mma": ((8, 0), (99, 0)),
}
"""The first and last NVIDIA architecture that has each."""


def native_backends(target: Target) -> list[str]:
    """What the device gets when nothing is forced, fastest first. The last takes every GEMM."""
    if not target.device.is_gpu:
        return ["cpu"]
    capability = target.device.compute_capability or (0, 0)
    names = [name for name, (first, last) in _TENSOR_CORES.items() if first <= capability <= last]
    kept = (name for name in names if target.excluded.isdisjoint((name, name.partition("_")[0])))
    return [*kept, "portable"]


def backend_tiers(gemm: Gemm, target: Target) -> list[list[Backend[Any]]]:
    """The back ends that take `gemm`: a forced one first, then the device's own."""
    forced = [] if target.backend is None or target.backend in target.excluded else [target.backend]
    tiers = (
        [BACKENDS[name] for name in names if BACKENDS[name].refusal(gemm, target) is None]
        for names in (forced, native_backends(target))
    )
    return [tier for tier in tiers if tier]


def has_tensor_cores(dtype: DType, target: Target, *, tf32: bool = False) -> bool:
    """Whether GEMMs of `dtype` run on tensor cores; with `tf32`, whether they do as TF32."""
    types = (FLOAT32,) if tf32 else (FLOAT16, BFLOAT16)
    return _first_backend(target) in _TENSOR_CORES and dtype in types


def may_use_tensor_cores(gemm: Gemm, target: Target) -> bool:
    """Unlike `has_tensor_cores`, this counts the types for which only some GEMMs can."""
    if gemm.dtype == FLOAT32 and not gemm.tf32:
        return "wgmma_f32" in (target.backend, *native_backends(target))
    return gemm.dtype != FLOAT64 and _first_backend(target) in _TENSOR_CORES


def has_copy_engine(target: Target) -> bool:
    return _first_backend(target) == "wgmma"


def _first_backend(target: Target) -> str:
    return target.backend or native_backends(target)[0]
