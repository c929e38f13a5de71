"""From a `Gemm` to nodes: picks a back end and a configuration, and sums a split's parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

from graphconv.errors import DeviceError
from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.dtypes import FLOAT32, accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import NO_EPILOGUE
from graphconv.kernels.gemm.backend import Backend, GemmConfig
from graphconv.kernels.gemm.backends import BACKENDS, backend_tiers, may_use_tensor_cores
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.move.strided_sum import emit_fill, emit_sum_of_parts
from graphconv.scheduler.plan.tasks import TaskGraph

_VECTOR = 8
"""Strides that are multiples of this stay so in a split's parts."""
_LEAST_USEFUL_SHARE = 0.8
"""Of the arithmetic, since a kernel may skip what lies in the padding."""
_OFFSET_PERIOD = 128
"""No back end cares for more alignment than this many elements."""


@dataclass(frozen=True)
class GemmPolicy:
    """What narrows the choice of a default configuration."""

    workspace: bool = True
    """False rules out temporaries: packed operands and split parts."""
    max_splits: int = 0
    """Zero for no bound. A bound is for short workspace, so it rules out `always_packs` too."""
    atomic: bool = False
    """Add a split's parts atomically, where the back end can."""


@dataclass(frozen=True)
class _Question:
    """Equal for GEMMs that differ only in their tensors' names, and where in them they lie."""

    shape: tuple[Any, ...]
    target: Target
    policy: GemmPolicy
    gemm: Gemm = field(compare=False)


def default_config(gemm: Gemm, target: Target, policy: GemmPolicy) -> tuple[GemmConfig, float]:
    """The best configuration of all the back ends that may run `gemm`, and its estimate."""
    views = tuple(
        (t.dtype, t.size, v.strides, v.offset % _OFFSET_PERIOD)
        for v in (gemm.image, gemm.filter, gemm.grid)
        for t in (v.tensor,)
    )
    sizes = (gemm.batch, gemm.groups, gemm.channels, gemm.features, gemm.axes, gemm.phases)
    shape = (gemm.form, sizes, views, gemm.tf32, gemm.constant_filter)
    return _default_config(_Question(shape, target, policy, gemm))


@lru_cache(maxsize=1024)
def _default_config(question: _Question) -> tuple[GemmConfig, float]:
    gemm, target = question.gemm, question.target
    for tier in backend_tiers(gemm, target):
        found = (_backend_default(backend, gemm, target, question.policy) for backend in tier)
        if timed := [(config, _total_s(gemm, target, config)) for config in found if config]:
            return min(timed, key=itemgetter(1))
    device = target.device
    raise DeviceError(
        f"no kernel for this problem fits {device.name}, which has {device.local_bytes} bytes of "
        f"local memory and work-groups of {device.max_work_group_size}; use another device"
    )


def _backend_default(
    backend: Backend[Any], gemm: Gemm, target: Target, policy: GemmPolicy
) -> GemmConfig | None:
    if policy.max_splits and backend.config_type.always_packs:
        return None
    config: GemmConfig | None
    config = backend.default_config(gemm, target, workspace=policy.workspace)
    if config and 0 < policy.max_splits < config.splits:
        config = replace(config, splits=policy.max_splits)
        if not backend.accepts(gemm, target, config):
            return _backend_default(backend, gemm, target, GemmPolicy(workspace=False))
    if config and policy.atomic and accepts(gemm, target, replace(config, atomic=True)):
        config = replace(config, atomic=True)
    return config


def _total_s(gemm: Gemm, target: Target, config: GemmConfig) -> float:
    return BACKENDS[config.backend].total_s(gemm, target, config)


def least_time_s(gemm: Gemm, target: Target) -> float:
    """About the least that any configuration takes. It costs far less than choosing one."""
    if may_use_tensor_cores(gemm, target):
        return gemm.traffic_bytes / target.bandwidth
    dot = dot_product(gemm.dtype, target)
    return _LEAST_USEFUL_SHARE * gemm.flops / target.flops / (dot.channels if dot else 1)


def accepts(gemm: Gemm, target: Target, config: GemmConfig) -> bool:
    """Whether `config`, which may come from a user or a file, can run `gemm` on `target`."""
    backend = BACKENDS[config.backend]
    if config.atomic and (not config.leaves_parts or accumulator(gemm.dtype) != FLOAT32):
        return False
    usable = any(backend in tier for tier in backend_tiers(gemm, target))
    return usable and backend.accepts(gemm, target, config)


def tuning_configs(gemm: Gemm, target: Target, *, atomics: bool) -> Iterator[GemmConfig]:
    """Valid configurations worth timing, best estimate first."""
    configs = [
        config
        for backend in backend_tiers(gemm, target)[0]
        for config in backend.configs(gemm, target)
    ]
    for config in sorted(configs, key=lambda config: _total_s(gemm, target, config)):
        yield config
        if atomics and accepts(gemm, target, atomic := replace(config, atomic=True)):
            yield atomic


def emit_gemm(tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: GemmConfig) -> None:
    """Add the `gemm` node `name`, with the nodes that a split reduction needs around it."""
    backend = BACKENDS[config.backend]
    if not config.leaves_parts:
        backend.emit(tasks, name, gemm, target, config)
        return

    (phase,) = gemm.phases
    if gemm.gathers:
        shape = (gemm.batch, gemm.groups, gemm.features, *phase.positions)
        result = replace(gemm.grid, offset=gemm.grid.offset + phase.grid_offset)
        phase = replace(phase, grid_offset=0)
    else:
        shape = (gemm.features, gemm.groups, gemm.channels, *phase.taps)
        result = replace(gemm.filter, offset=gemm.filter.offset + phase.filter_offset)
        phase = replace(phase, filter_offset=0)
    if config.atomic and result.tensor.dtype == FLOAT32 and not gemm.epilogue:
        emit_fill(tasks, f"{name}_zero", shape, result, target)
        backend.emit(tasks, name, gemm, target, config)
        return

    strides, size = _compact(shape, result.strides)
    parts = 1 if config.atomic else config.splits
    tensor = tasks.temporary(f"{name}_parts", (parts, size), accumulator(gemm.dtype))
    sums = Strided(tensor, strides)
    if config.atomic:
        emit_fill(tasks, f"{name}_zero", (size,), Strided(tensor, (1,)), target)
    partial = replace(
        gemm.with_result(sums),
        phases=(phase,),
        epilogue=NO_EPILOGUE,
        split_stride=0 if config.atomic else size,
    )
    backend.emit(tasks, name, partial, target, config)
    kind = "cast" if config.atomic else "reduce"
    emit_sum_of_parts(
        tasks,
        f"{name}_{kind}",
        shape,
        sums,
        result,
        target,
        gemm.epilogue,
        parts=parts,
        part_stride=size,
        kind=kind,
    )


def _compact(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Strides in the same order without the gaps, and the elements that they span."""
    compact, size = list(strides), 1
    for i in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[i] > 1:
            compact[i] = round_up(size, math.gcd(strides[i], _VECTOR)) if size > 1 else 1
            size = compact[i] * shape[i]
    return tuple(compact), round_up(size, _VECTOR)
