"""Convolution as a plain matrix product, with every window written out as a column."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import gpu_style
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.move.columns import Columns, col2im_node, im2col_node
from graphconv.kernels.move.zero_insertion import MAX_CELLS, zero_insertion_node
from graphconv.scheduler.plan.tasks import DType
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm
from graphconv.solvers.phases import most_tiles
from graphconv.solvers.pixel_major import emit_pixel_major, pixel_major_variants
from graphconv.solvers.repack import Packing, channels_last, packed
from graphconv.solvers.solver import Algorithm, Solver

_SLICE_BYTES = 256 * 2**20
_OVERLAPPING_SLICES = 4
_MANY_TILES = 64


def _terms(conv: Convolution) -> int:
    return conv.channels * math.prod(conv.taps)


def _images_within_slice(conv: Convolution, dtype: DType) -> int:
    image_bytes = conv.groups * _terms(conv) * math.prod(conv.positions) * dtype.itemsize
    return max(_SLICE_BYTES // image_bytes, 1)


def _with_columns(
    builder: Builder, conv: Convolution, terms: int, dtype: DType
) -> tuple[Convolution, Columns]:
    """The 1x1 convolution whose x is the columns. `terms` may leave unused ones at the end.

    The terms lie in the filter's own order, so the filter is a matrix as it stands.
    """
    axes = range(3, 3 + conv.rank)
    order = (0, *axes, 1, 2) if conv.y.channel == 1 else (0, 1, 2, *axes)
    shape = (conv.batch, conv.groups, terms, *conv.positions)
    view = builder.temporary_view("columns", shape, order, dtype)
    w = conv.w
    product = replace(
        conv,
        channels=terms,
        windows=tuple(Window(positions, positions) for positions in conv.positions),
        x=view,
        w=w.restrided(channel=1, axes=(0,) * conv.rank),
    )
    by_channel = view.restrided(channel=view.channel * w.channel)
    taps = tuple(view.channel * stride for stride in w.axes)
    sizes = (conv.batch, conv.groups, conv.channels, conv.windows)
    return product, Columns(*sizes, conv.x, by_channel, taps)


def _is_subsampling(conv: Convolution) -> bool:
    """Whether the columns are some of the image's cells, as they are."""
    windows = conv.windows
    return all(w.is_pointwise for w in windows) and any(w.stride > 1 for w in windows)


def _emit_product(builder: Builder, product: Convolution) -> None:
    (emit_pixel_major if builder.option("planes") else emit_implicit_gemm)(builder, product)


def _can_insert_zeros(conv: Convolution, target: Target) -> bool:
    shape = conv.shape("x")
    return (
        gpu_style(target)
        and _is_subsampling(conv)
        and not conv.epilogue
        and conv.y.channel != 1
        and conv.size("x") <= MAX_CELLS
        and Packing(shape, shape, tuple(range(len(shape)))).found_in(conv.x) is not None
    )


class _ExplicitGemm(Solver):
    """With `planes`, the product takes the form of pixel_major.py."""

    algorithm = Algorithm.GEMM

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        """Without a stride, the solvers for 1x1 filters take planes with no columns."""
        if _is_subsampling(conv) and conv.y.channel != 1:
            return pixel_major_variants(conv, target, conv.y)
        return [{}]

    def needs_workspace(self, conv: Convolution) -> bool:
        return True

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        """If the columns would be a plain copy of the image."""
        unstrided = all(window.is_pointwise and window.stride == 1 for window in conv.windows)
        alike = (conv.x.channel == 1) == (conv.y.channel == 1)
        return unstrided and alike and len(self.variants(conv, target)) == 1


class GemmCol2im(_ExplicitGemm):
    """With `pad`, the terms are padded to a multiple of it, in a copy of the filter."""

    name = "gemm_col2im"
    number = 1005
    directions = ("backward_data",)
    aliases = ("GemmBwdRest",)

    def is_favourite(self, conv: Convolution) -> bool:
        return most_tiles(conv) >= _MANY_TILES

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        if has_tensor_cores(conv.dtype, target) and _terms(conv) % TENSOR_CORE_CHANNELS:
            return [{"pad": TENSOR_CORE_CHANNELS}, {}]
        return super().variants(conv, target)

    def slice_images(self, conv: Convolution, target: Target) -> int:
        """Several slices, so that one's product can run beside another's col2im."""
        most = _images_within_slice(conv, accumulator(conv.dtype))
        if _can_insert_zeros(conv, target):
            return most  # both nodes are bound by memory, so overlap gains nothing
        return min(ceil_div(conv.batch, _OVERLAPPING_SLICES), most)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        terms = round_up(_terms(conv), builder.option("pad") or 1)
        inserts_zeros = terms == _terms(conv) and _can_insert_zeros(conv, builder.target)
        dtype = conv.x.tensor.dtype if inserts_zeros else accumulator(conv.dtype)
        product, columns = _with_columns(builder, conv, terms, dtype)
        w = product.w
        if terms > _terms(conv):
            given = replace(product, channels=_terms(conv)).shape("w")
            w = packed(builder, "w", w, channels_last("w", given, product.shape("w")))
        _emit_product(builder, replace(product, w=w, epilogue=NO_EPILOGUE))
        name, target = builder.prefix + "col2im", builder.target
        if inserts_zeros:
            builder.tasks.add(
                zero_insertion_node(name, product.x.tensor, conv.x, conv.windows, target)
            )
        else:
            builder.tasks.add(col2im_node(name, columns, target, conv.epilogue))


class GemmIm2col(_ExplicitGemm):
    name = "gemm_im2col"
    number = 1006
    directions = ("forward", "backward_weights")
    aliases = ("GemmFwdRest", "GemmWrwUniversal")

    def slice_images(self, conv: Convolution, target: Target) -> int:
        return _images_within_slice(conv, conv.dtype)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        product, columns = _with_columns(builder, conv, _terms(conv), conv.dtype)
        if _is_subsampling(conv):
            dense = conv.unstrided()
            builder.copy("im2col", "im2col", dense.shape("x"), dense.x, product.x)
        else:
            builder.tasks.add(im2col_node(builder.prefix + "im2col", columns, builder.target))
        _emit_product(builder, product)
