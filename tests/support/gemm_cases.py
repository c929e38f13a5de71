"""Random `Gemm`s, and their results computed straight from the definition in spec.py."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from graphconv.kernels.common.dtypes import FLOAT32, accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from tests.support import serial


@dataclass
class Case:
    gemm: Gemm
    arrays: dict


def dense_view(name, role, dtype, counts, channels_last, channel_multiple=1):
    """A view of [outer, group, channel, *axes] `counts`, with the channels optionally padded."""
    padded = list(counts)
    padded[2] = -(-counts[2] // channel_multiple) * channel_multiple
    order = [0, *range(3, len(counts)), 1, 2] if channels_last else list(range(len(counts)))
    strides, size = [0] * len(counts), 1
    for index in reversed(order):
        strides[index], size = size, size * padded[index]
    return Strided(Tensor(name, (size,), np.dtype(dtype), role), tuple(strides))


def make_case(rng, form, dtype, *, batch, groups, channels, features, axes, phases, **options):
    """Phases interleave along the last axis of the grid and follow each other in the filter."""
    channels_last = options.pop("channels_last", (True,) * 3)
    multiple = options.pop("channel_multiple", 1)
    result_type = options.pop("result_type", None) or (
        accumulator(dtype) if dtype == np.int8 else dtype
    )
    gathers, count = form is Form.GATHER, len(phases)
    positions = [max(phase.positions[i] for phase in phases) for i in range(len(axes))]
    taps = [max(1, *(phase.taps[i] for phase in phases)) for i in range(len(axes))]
    positions[-1] *= count
    taps[-1] *= count
    counts = {
        "image": (batch, groups, channels, *(axis.size for axis in axes)),
        "filter": (features, groups, channels, *taps),
        "grid": (batch, groups, features, *positions),
    }
    views = {}
    for (name, shape), last in zip(counts.items(), channels_last, strict=True):
        is_result = name == ("grid" if gathers else "filter")
        role, kind = (Role.OUTPUT, result_type) if is_result else (Role.INPUT, dtype)
        views[name] = dense_view(name, role, kind, shape, last, multiple)
    filter_step, grid_step = views["filter"].axes[-1], views["grid"].axes[-1]
    for name, step in (("filter", filter_step), ("grid", grid_step)):
        views[name] = views[name].restrided(axes=(*views[name].axes[:-1], step * count))
    phases = tuple(
        replace(phase, filter_offset=i * filter_step, grid_offset=i * grid_step)
        for i, phase in enumerate(phases)
    )
    gemm = Gemm(form, batch, groups, channels, features, tuple(axes), phases, **views)
    if options.pop("epilogue", False):
        result = gemm.result.tensor
        bias = Tensor("bias", (groups * features,), result.dtype, Role.INPUT)
        addend = replace(result, name="addend", role=Role.INPUT)
        gemm = replace(gemm, epilogue=Epilogue(bias, addend, relu=True))
    assert not options, options
    inputs = [t for t in tensors_of(gemm) if t.role is Role.INPUT]
    return Case(gemm, {t.name: rng.integers(-3, 4, t.size).astype(t.dtype) for t in inputs})


def random_case(rng, form, dtype=FLOAT32, *, rank=2, phases=1, most_channels=40, **options):
    axes = [
        Axis(int(rng.integers(1, (40, 14, 7)[rank - 1])), int(rng.integers(1, 4)), int(dilation))
        for dilation in rng.choice([1, 1, 2, -1], rank)
    ]

    def phase():
        return Phase(
            tuple(int(rng.integers(1, axis.size // axis.stride + 3)) for axis in axes),
            tuple(int(rng.integers(phases == 1 or rng.random() < 0.8, 4)) for _ in axes),
            tuple(int(rng.integers(-2, 2)) for _ in axes),
        )

    unit = options.pop("channel_unit", 1)
    sizes = {
        "batch": int(rng.integers(1, 6)),
        "groups": int(rng.choice([1, 1, 2, 3])),
        "channels": unit * int(rng.integers(1, most_channels // unit + 1)),
        "features": unit * int(rng.integers(1, most_channels // unit + 1)),
    }
    chosen = [phase() for _ in range(phases)]
    return make_case(rng, form, dtype, axes=axes, phases=chosen, **(sizes | options))


def tensors_of(gemm):
    return [gemm.image.tensor, gemm.filter.tensor, gemm.grid.tensor, *gemm.epilogue.tensors]


def _window(flat, view, counts, offset=0):
    strides = view.strides
    return np.lib.stride_tricks.as_strided(
        flat[view.offset + offset :], counts, [8 * stride for stride in strides]
    )


def expected(case):
    """The flat result in float64, with NaN in the cells that the GEMM must not write."""
    gemm = case.gemm
    flat = {name: array.astype(np.float64) for name, array in case.arrays.items()}
    flat[gemm.result.tensor.name] = np.full(gemm.result.tensor.size, np.nan)
    n, g, c, k = gemm.batch, gemm.groups, gemm.channels, gemm.features
    image = _window(flat["image"], gemm.image, (n, g, c, *(axis.size for axis in gemm.axes)))
    for phase in gemm.phases:
        weights = _window(flat["filter"], gemm.filter, (k, g, c, *phase.taps), phase.filter_offset)
        grid_counts = (n, g, k, *phase.positions)
        grid = _window(flat["grid"], gemm.grid, grid_counts, phase.grid_offset)
        sums = np.zeros((n, g, k, math.prod(phase.positions)))
        for tap in itertools.product(*map(range, phase.taps)):
            patch = image
            for i, axis in enumerate(gemm.axes):
                start = tap[i] * axis.dilation + phase.origin[i]
                cells = np.arange(phase.positions[i]) * axis.stride + start
                inside = (cells >= 0) & (cells < axis.size)
                patch = np.take(patch, np.where(inside, cells, 0), 3 + i)
                patch = np.where(inside.reshape(-1, *[1] * (gemm.rank - 1 - i)), patch, 0)
            patch = patch.reshape(n, g, c, -1)
            if gemm.gathers:
                sums += weights[(..., *tap)].transpose(1, 0, 2) @ patch
            else:
                products = grid.reshape(n, g, k, -1) @ patch.transpose(0, 1, 3, 2)
                weights[(..., *tap)] = products.sum(0).transpose(1, 0, 2)
        if gemm.gathers:
            if gemm.epilogue.bias is not None:
                sums += flat["bias"].reshape(g, k, 1)
            sums = sums.reshape(grid_counts)
            if gemm.epilogue.addend is not None:
                sums += _window(flat["addend"], gemm.grid, grid_counts, phase.grid_offset)
            grid[...] = np.where(sums < 0, 0, sums) if gemm.epilogue.relu else sums
    return flat[gemm.result.tensor.name]


def graph_of(backend, gemm, target, config):
    tasks = TaskGraph()
    tasks.tensors.update({tensor.name: tensor for tensor in tensors_of(gemm)})
    backend.emit(tasks, "gemm", gemm, target, config)
    return tasks


def stored_parts(config):
    return config.splits if config.leaves_parts and not config.atomic else 1


def computed(backend, case, target, config):
    """The flat result in float64. The parts of a split are added here, on the host."""
    gemm, arrays = case.gemm, dict(case.arrays)
    result = gemm.result.tensor
    parts = stored_parts(config)
    if config.leaves_parts:
        result = replace(result, shape=(parts, result.size), dtype=accumulator(gemm.dtype))
        gemm = gemm.with_result(replace(gemm.result, tensor=result))
        gemm = replace(gemm, split_stride=0 if config.atomic else result.shape[1])
    if config.atomic:
        arrays[result.name] = expected(case) * 0
    got = serial.run(graph_of(backend, gemm, target, config), arrays)[result.name]
    with np.errstate(invalid="ignore"):
        return got.astype(np.float64).reshape(parts, -1).sum(0)


def assert_exact(backend, case, target, config):
    assert backend.accepts(case.gemm, target, config), (config, case.gemm)
    dtype = case.gemm.result.tensor.dtype
    want = expected(case)
    if dtype.kind == "i":
        unwritten = -stored_parts(config)  # the poison, once a part
        want = np.where(np.isnan(want), unwritten, want)
    elif not config.leaves_parts:
        want = want.astype(dtype).astype(np.float64)
    got = computed(backend, case, target, config)
    np.testing.assert_array_equal(got, want, err_msg=f"{config} on {case.gemm}")
