"""A CPU's dot-product instructions, which multiply the channels within 32-bit words.

Where both operands have whole words of neighbouring channels, the GEMM is one over words. The
kernel moves those as it moves float32 or int32, and only its innermost step differs.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from graphconv.kernels.common.dtypes import BFLOAT16, INT8, accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import DType


class DotProduct(NamedTuple):
    word: str
    """The element type in dot.cl."""
    channels: int
    instruction: str | None = None
    """None for the portable twin."""


_TWINS = {BFLOAT16: DotProduct("bf16x2", 2), INT8: DotProduct("i8x4", 4)}
_INSTRUCTIONS = {
    (BFLOAT16, 16): ("avx512_bf16", "vdpbf16ps"),
    (INT8, 16): ("avx512_vnni", "vpdpbusd"),
    (INT8, 8): ("avx_vnni", "%{vex%} vpdpbusd"),
}
"""By type and vector width: the feature, and its instruction."""


def dot_product(dtype: DType, target: Target) -> DotProduct | None:
    """What the CPU back end has for `dtype` on `target`."""
    if dtype not in _TWINS or target.device.is_gpu or target.backend not in (None, "cpu"):
        return None
    if target.emulates_dot_products:
        return _TWINS[dtype]
    feature, instruction = _INSTRUCTIONS.get((dtype, target.device.vector_width), (None, None))
    if feature not in target.device.cpu_features:
        return None
    if dtype == BFLOAT16 and "AMD" not in target.device.vendor:
        return None  # Intel's takes longer than the two float32 multiply-adds that it replaces
    return _TWINS[dtype]._replace(instruction=instruction)


@lru_cache(maxsize=4)
def in_words(gemm: Gemm, channels: int) -> Gemm | None:
    """`gemm` over words of that many channels, if it has them. Its operands only stand in."""
    image, weights = gemm.image, gemm.filter
    if not (gemm.gathers and image.channel == weights.channel == 1):
        return None
    counted = (
        *zip((gemm.batch, gemm.groups), (image.outer, image.group), strict=True),
        *zip((axis.size for axis in gemm.axes), image.axes, strict=True),
        *zip((gemm.features, gemm.groups), (weights.outer, weights.group), strict=True),
        *zip(gemm.taps, weights.axes, strict=True),
    )
    starts = (image.offset, weights.offset, *(phase.filter_offset for phase in gemm.phases))
    strides = (stride for count, stride in counted if count > 1)
    if math.gcd(gemm.channels, *starts, *strides) % channels:
        return None

    def words(view: Strided) -> Strided:
        tensor = view.tensor
        tensor = replace(tensor, shape=(tensor.size // channels,), dtype=accumulator(tensor.dtype))
        strides = tuple(stride // channels for stride in view.strides)
        return Strided(tensor, strides, view.offset // channels).restrided(channel=1)

    return replace(
        gemm,
        channels=gemm.channels // channels,
        phases=tuple(replace(p, filter_offset=p.filter_offset // channels) for p in gemm.phases),
        image=words(image),
        filter=words(weights),
    )
