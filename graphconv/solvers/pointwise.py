"""The solvers for 1x1 filters without padding, where a convolution is a plain matrix product.

With the parameter `planes`, each takes the form of pixel_major.py.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE
from graphconv.kernels.gemm.backends import TF32_CHANNELS
from graphconv.kernels.move.strided_sum import emit_sum_of_parts
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm
from graphconv.solvers.pixel_major import (
    emit_pixel_major,
    has_contiguous_pixels,
    pixel_major_variants,
    suits_pixel_major,
)
from graphconv.solvers.solver import Algorithm, Solver


def _refusal(conv: Convolution) -> str | None:
    if max(conv.taps) > 1:
        return "the filter is not 1x1"
    return None if all(window.is_pointwise for window in conv.windows) else "there is padding"


def _is_strided(conv: Convolution) -> bool:
    return any(window.stride > 1 for window in conv.windows)


def _emit_product(builder: Builder, conv: Convolution) -> None:
    if builder.option("planes"):
        emit_pixel_major(builder, conv)
    elif conv.direction == "backward_weights":
        emit_implicit_gemm(builder, conv)
    else:
        emit_implicit_gemm(builder.without_workspace(), conv)


class _InPlace(Solver):
    """Without a stride, it takes its operands as they lie."""

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        return not _is_strided(conv) and len(self.variants(conv, target)) == 1


class Gemm1x1(_InPlace):
    name = "gemm_1x1"
    number = 1003
    algorithm = Algorithm.GEMM
    directions = ("forward", "backward_data")
    aliases = ("GemmBwd1x1_stride1", "GemmFwd1x1_0_1")

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv) or ("the stride is above 1" if _is_strided(conv) else None)

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        return pixel_major_variants(conv, target, conv.x, conv.y)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        _emit_product(builder, conv)


class Gemm1x1Strided(Solver):
    """One product over all images, in CNHW, between two transposes."""

    name = "gemm_1x1_strided"
    number = 1004
    algorithm = Algorithm.GEMM
    directions = ("backward_data",)
    aliases = ("GemmBwd1x1_stride2",)

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv) or (None if _is_strided(conv) else "the stride is 1")

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        pixels = conv.batch * math.prod(conv.positions)
        return [{}, {"planes": 1}] if suits_pixel_major(conv, pixels, target) else [{}]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        dense, x, y = conv.unstrided(), conv.labels["x"], conv.labels["y"]
        shape, order = dense.shape("x"), (1, 2, 0, *range(3, 3 + conv.rank))
        # Other tensors are met only on the way back, and the result is rounded once.
        ends_late = bool(conv.epilogue.addend or conv.epilogue.operands)
        sum_type = accumulator(conv.dtype) if ends_late else conv.x.tensor.dtype
        dy = builder.temporary_view(f"{y}_cnhw", conv.shape("y"), order, conv.dtype)
        dx = builder.temporary_view(f"{x}_cnhw", shape, order, sum_type)
        builder.fill_result(conv)
        builder.copy(f"transpose_{y}", "transpose", conv.shape("y"), conv.y, dy)
        product = _as_one_image(replace(dense, x=dx, y=dy))
        if not ends_late:
            _emit_product(builder, product)
            builder.copy(f"transpose_{x}", "transpose", shape, dx, dense.x)
            return
        _emit_product(builder, replace(product, epilogue=NO_EPILOGUE))
        emit_sum_of_parts(
            builder.tasks,
            f"{builder.prefix}transpose_{x}",
            shape,
            dx,
            dense.x,
            builder.target,
            conv.epilogue,
            kind="transpose",
        )


def _as_one_image(conv: Convolution) -> Convolution:
    """In CNHW, a channel's pixels run on through the batch."""
    pixels = conv.batch * math.prod(conv.positions)
    x, y = (view.restrided(outer=view.tensor.size, axes=(1,)) for view in (conv.x, conv.y))
    windows = (Window(pixels, pixels),)
    return replace(conv, batch=1, windows=windows, x=x, y=y, w=conv.w.restrided(axes=(0,)))


class Wrw1x1(_InPlace):
    name = "wrw_1x1"
    number = 1007
    algorithm = Algorithm.DIRECT
    directions = ("backward_weights",)
    aliases = ("ConvAsmBwdWrW1x1",)

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv)

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        return pixel_major_variants(conv, target, *self._read_in_place(conv))

    def tf32_variants(self, conv: Convolution) -> Sequence[Variant]:
        planes = all(
            has_contiguous_pixels(view, conv.positions) for view in self._read_in_place(conv)
        )
        is_aligned = math.prod(conv.positions) % TF32_CHANNELS == 0
        return [{"planes": 1}] if planes and is_aligned and conv.groups == 1 else []

    def _read_in_place(self, conv: Convolution) -> list[Strided]:
        return [conv.y] if _is_strided(conv) else [conv.x, conv.y]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        dense = conv.unstrided()
        if _is_strided(conv):
            dense = replace(dense, x=_subsampled(builder, dense))
        _emit_product(builder, dense)


def _subsampled(builder: Builder, conv: Convolution) -> Strided:
    """A dense copy of x in dy's layout, so that both are read the same way."""
    axes, shape = range(3, 3 + conv.rank), conv.shape("x")
    order = (0, 1, 2, *axes) if has_contiguous_pixels(conv.y, conv.positions) else (0, *axes, 1, 2)
    copy = builder.temporary_view(f"{conv.labels['x']}_subsampled", shape, order, conv.dtype)
    builder.copy("subsample", "subsample", shape, conv.x, copy)
    return copy
