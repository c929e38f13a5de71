"""The back end for float32 in full precision on Hopper: six products of bfloat16 pieces."""

from dataclasses import dataclass

from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.float32.backend import Float32Backend, Float32Config
from graphconv.kernels.gemm.spec import Gemm


@dataclass(frozen=True, kw_only=True)
class ExactConfig(Float32Config):
    backend = "wgmma_f32"


class WgmmaF32(Float32Backend[ExactConfig]):
    config_type = ExactConfig
    pieces = 3
    cell_bytes = 6
    product_clocks = 6 / 64
    tiles = ((128, 128), (128, 96), (192, 64), (128, 64), (192, 32), (64, 64))

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if gemm.dtype != FLOAT32:
            return "it takes only float32"
        if gemm.tf32 and target.backend != self.name:
            return "wgmma_tf32 takes the same GEMMs, and is faster"
        return warp_group.refusal(target, self.name)


BACKEND = WgmmaF32()
