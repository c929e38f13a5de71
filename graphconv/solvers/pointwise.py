"""The solvers for 1x1 filters without padding, where a convolution is a plain matrix product."""

from dataclasses import replace

from graphconv.kernels.divisor import ceil_div
from graphconv.kernels.dtypes import accumulator
from graphconv.kernels.elementwise import emit_reduce
from graphconv.kernels.gemm.lowering import strided
from graphconv.kernels.gemm.spec import View
from graphconv.kernels.target import Target
from graphconv.kernels.window import Window
from graphconv.solvers.builder import Builder
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm
from graphconv.solvers.solver import Algorithm, Solver


def _refusal(conv: Convolution) -> str | None:
    if max(conv.taps) > 1:
        return "the filter is not 1x1"
    if any(w.padding or w.positions != ceil_div(w.size, w.stride) for w in conv.windows):
        return "there is padding"
    return None


def _is_strided(conv: Convolution) -> bool:
    return any(window.stride > 1 for window in conv.windows)


def _unstrided(conv: Convolution) -> Convolution:
    """With x cut down to the cells that the filter meets."""
    axes = tuple(s * window.stride for s, window in zip(conv.x.axes, conv.windows, strict=True))
    windows = tuple(Window(positions, positions) for positions in conv.positions)
    return replace(conv, windows=windows, x=replace(conv.x, axes=axes))


class Gemm1x1(Solver):
    name = "gemm_1x1"
    number = 1003
    algorithm = Algorithm.GEMM
    directions = ("forward", "backward_data")
    aliases = ("GemmBwd1x1_stride1", "GemmFwd1x1_0_1")

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv) or ("the stride is above 1" if _is_strided(conv) else None)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        emit_implicit_gemm(builder.without_workspace(), conv)


class Gemm1x1Strided(Solver):
    """One product over all images, in CNHW, between two transposes."""

    name = "gemm_1x1_strided"
    number = 1004
    algorithm = Algorithm.GEMM
    directions = ("backward_data",)
    aliases = ("GemmBwd1x1_stride2",)

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv) or (None if _is_strided(conv) else "the stride is 1")

    def emit(self, builder: Builder, conv: Convolution) -> None:
        dense, x, y = _unstrided(conv), conv.labels["x"], conv.labels["y"]
        shape, order = dense.shape("x"), (1, 2, 0, *range(3, 3 + conv.rank))
        # The addend is met only on the way back, and the result is rounded once.
        sum_type = accumulator(conv.dtype) if conv.addend else conv.x.tensor.dtype
        dy = builder.temporary_view(f"{y}_cnhw", conv.shape("y"), order, conv.dtype)
        dx = builder.temporary_view(f"{x}_cnhw", shape, order, sum_type)
        builder.fill_result(conv)
        builder.copy(f"transpose_{y}", "transpose", conv.shape("y"), conv.y, dy)
        product = replace(dense, x=dx, y=dy)
        if conv.addend is None:
            emit_implicit_gemm(builder.without_workspace(), product)
            builder.copy(f"transpose_{x}", "transpose", shape, dx, dense.x)
            return
        product = replace(product, bias=None, addend=None, relu=False)
        emit_implicit_gemm(builder.without_workspace(), product)
        where = (builder.tasks, f"{builder.prefix}transpose_{x}", shape, strided(dx))
        emit_reduce(*where, strided(dense.x), builder.target, conv.epilogue, kind="transpose")


class Wrw1x1(Solver):
    name = "wrw_1x1"
    number = 1007
    algorithm = Algorithm.DIRECT
    directions = ("backward_weights",)
    aliases = ("ConvAsmBwdWrW1x1",)

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        return _refusal(conv)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        dense = _unstrided(conv)
        if _is_strided(conv):
            dense = replace(dense, x=_subsampled(builder, dense))
        emit_implicit_gemm(builder, dense)


def _subsampled(builder: Builder, conv: Convolution) -> View:
    """A dense copy of x in dy's layout, so that both are read the same way."""
    axes, shape = range(3, 3 + conv.rank), conv.shape("x")
    order = (0, *axes, 1, 2) if conv.y.channel == 1 else (0, 1, 2, *axes)
    copy = builder.temporary_view(f"{conv.labels['x']}_subsampled", shape, order, conv.dtype)
    builder.copy("subsample", "subsample", shape, conv.x, copy)
    return copy
