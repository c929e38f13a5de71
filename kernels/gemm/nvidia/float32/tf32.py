"""The back end for TF32 in any layout on Hopper."""

from dataclasses import dataclass

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.float32.backend import Float32Backend, Float32Config
from graphconv.kernels.gemm.spec import Gemm

_MOST_TERMS = 16384
"""In one sum. Tensor cores truncate as they add, so a longer one must be split."""


@dataclass(frozen=True, kw_only=True)
class Tf32Config(Float32Config):
    backend = "wgmma_tf32"


class WgmmaTf32(Float32Backend[Tf32Config]):
    config_type = Tf32Config
    pieces = 1
    cell_bytes = 4
    product_clocks = 2 / 64
    tiles = ((128, 256), (192, 128), (128, 128), (192, 64), (128, 64), (64, 64))

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if not (gemm.tf32 and gemm.dtype == FLOAT32):
            return "it takes only float32 with TF32 allowed"
        refusal = warp_group.refusal(target, self.name)
        return refusal or search.split_refusal(gemm, self.fewest_splits(gemm))

    def fewest_splits(self, gemm: Gemm) -> int:
        return ceil_div(gemm.reduction, _MOST_TERMS)


BACKEND = WgmmaTf32()
