"""A 1x1 convolution on channels-first tensors, as a GEMM whose contiguous index is the pixel.

Tensor cores want each view's channel index contiguous. Exchanging the roles of the indices gives
them that without transposing an image.
"""

import math

from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_copy_engine, has_tensor_cores
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.repack import channels_last, packed


def has_contiguous_pixels(view: Strided, sizes: tuple[int, ...]) -> bool:
    """Whether each channel's pixels are one run."""
    strides = zip(sizes, view.axes, dense_strides(sizes), strict=True)
    return all(size == 1 or found == dense for size, found, dense in strides)


def suits_pixel_major(conv: Convolution, pixels: int, target: Target) -> bool:
    """A bias would lie along the wrong index, and the groups' index is taken by the batch."""
    multiple = TENSOR_CORE_CHANNELS // 2 if has_copy_engine(target) else TENSOR_CORE_CHANNELS
    return (
        has_tensor_cores(conv.dtype, target)
        and pixels % multiple == 0
        and conv.groups == 1
        and conv.epilogue.bias is None
    )


def pixel_major_variants(conv: Convolution, target: Target, *views: Strided) -> list[Variant]:
    """The plain product, and this form if it suits. The GEMM takes `views` as they lie."""
    planes = all(has_contiguous_pixels(view, conv.positions) for view in views)
    if planes and suits_pixel_major(conv, math.prod(conv.positions), target):
        return [{}, {"planes": 1}]
    return [{}]


def emit_pixel_major(builder: Builder, conv: Convolution) -> None:
    """`conv` is 1x1 with stride 1, and its x and y have planes."""
    if conv.direction == "backward_weights":
        builder.gemm("gemm", _weight_gradient(conv))
        return
    if conv.direction == "backward_data" and conv.w.channel == 1 and not conv.epilogue:
        builder.gemm("gemm", _data_gradient(conv))
        return
    source, result, w = conv.x, conv.y, conv.w
    depth, rows = conv.channels, conv.features
    if conv.direction == "backward_data":
        source, result, depth, rows = result, source, rows, depth
        w = w.restrided(outer=w.channel, channel=w.outer)
    shape = (rows, 1, depth, *conv.taps)
    w = packed(builder, "w", w, channels_last("w", shape, shape))
    gemm = Gemm(
        Form.GATHER,
        batch=1,
        groups=conv.batch,
        channels=depth,
        features=math.prod(conv.positions),
        axes=(Axis(rows),),
        phases=(Phase((rows,), (1,), (0,)),),
        image=w.restrided(outer=rows * w.outer, group=0, axes=(w.outer,)),
        filter=source.restrided(outer=1, group=source.outer, axes=(0,)),
        grid=result.restrided(group=result.outer, channel=1, axes=(result.channel,)),
        epilogue=conv.epilogue,
    )
    builder.gemm("gemm", gemm)


def _data_gradient(conv: Convolution) -> Gemm:
    """The features are the positions that are summed over, so w needs no transpose either."""
    x, y, w = conv.x, conv.y, conv.w
    return Gemm(
        Form.CORRELATE,
        batch=1,
        groups=conv.batch,
        channels=math.prod(conv.positions),
        features=conv.channels,
        axes=(Axis(conv.features),),
        phases=(Phase((conv.features,), (1,), (0,)),),
        image=y.restrided(group=y.outer, channel=1, axes=(y.channel,)),
        filter=x.restrided(outer=x.channel, group=x.outer, channel=1, axes=(0,)),
        grid=w.restrided(outer=conv.features * w.outer, group=0, axes=(w.outer,)),
    )


def _weight_gradient(conv: Convolution) -> Gemm:
    """The pixels are the channels, and the images are the taps of one window."""
    x, y, w = conv.x, conv.y, conv.w
    return Gemm(
        Form.GATHER,
        batch=1,
        groups=1,
        channels=math.prod(conv.positions),
        features=conv.channels,
        axes=(Axis(conv.batch), Axis(conv.features)),
        phases=(Phase((1, conv.features), (conv.batch, 1), (0, 0)),),
        image=y.restrided(outer=conv.batch * y.outer, channel=1, axes=(y.outer, y.channel)),
        filter=x.restrided(outer=x.channel, channel=1, axes=(x.outer, 0)),
        grid=w.restrided(outer=conv.size("w"), axes=(conv.size("w"), w.outer)),
    )
