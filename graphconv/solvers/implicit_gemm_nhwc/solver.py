"""The implicit GEMM on rearranged copies of the tensors."""

from collections.abc import Sequence

from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import has_tensor_cores
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import ImplicitGemmSolver
from graphconv.solvers.implicit_gemm_nhwc.block_diagonal import BlockDiagonal
from graphconv.solvers.implicit_gemm_nhwc.depth_last import DepthLast
from graphconv.solvers.implicit_gemm_nhwc.padded import Padded
from graphconv.solvers.implicit_gemm_nhwc.unfolding import Unfolded
from graphconv.solvers.implicit_gemm_nhwc.wide_pixels import WidePixels
from graphconv.solvers.phases import axis_tiles
from graphconv.solvers.repack import (
    has_channels_last,
)

_PLAIN = Padded()
_ARRANGEMENTS = (Unfolded(), _PLAIN, BlockDiagonal(), DepthLast(), WidePixels())
"""Between equal estimates the earlier wins, and so it does if several parameters are set."""


class ImplicitGemmNhwc(ImplicitGemmSolver):
    name = "implicit_gemm_nhwc"
    number = 1001
    aliases = (
        "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC",
    )

    def needs_workspace(self, conv: Convolution) -> bool:
        return not all(has_channels_last(conv, role) for role in "xwy")

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        repacks = (
            conv.dtype == INT8
            or has_tensor_cores(conv.dtype, target)
            or dot_product(conv.dtype, target)
        )
        return not (repacks or self.needs_workspace(conv))

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        return [variant for each in _ARRANGEMENTS for variant in each.applies(conv, target)]

    def tf32_variants(self, conv: Convolution) -> Sequence[Variant]:
        return [variant for each in _ARRANGEMENTS for variant in each.applies_in_tf32(conv)]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        if conv.direction == "backward_data" and not all(map(axis_tiles, conv.windows)):
            builder.fill_result(conv)  # every window lies in the padding
            return
        chosen = (each for each in _ARRANGEMENTS if builder.option(each.parameter))
        next(chosen, _PLAIN).emit(builder, conv)
