"""Takes the pixels of a window's row as one, where the windows tile the last axis.

That is how vision transformers and ConvNeXt cut an image into patches. With channels last nothing
moves, and a few channels become a run that is worth a tensor core's time.
"""

from dataclasses import replace

from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.backends import has_tensor_cores
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm, merge_variants
from graphconv.solvers.implicit_gemm_nhwc.arrangement import Arrangement
from graphconv.solvers.repack import has_channels_last

_MOST_CHANNELS = 32


class WidePixels(Arrangement):
    parameter = "widen"

    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        last = conv.windows[-1]
        tiles_axis = (last.stride, last.dilation, last.padding) == (last.taps, 1, 0)
        if (
            has_tensor_cores(conv.dtype, target)
            and tiles_axis
            and last.positions < last.positions * last.taps == last.size
            and conv.groups == 1
            and conv.channels <= _MOST_CHANNELS
            and all(has_channels_last(conv, role) for role in "xw")
            and not (conv.direction == "backward_data" and conv.epilogue.bias)
        ):
            return [{"widen": 1, **merge} for merge in merge_variants(_widened(conv))]
        return []

    def emit(self, builder: Builder, conv: Convolution) -> None:
        emit_implicit_gemm(builder, _widened(conv))


def _widened(conv: Convolution) -> Convolution:
    *outer, last = conv.windows
    channels = last.taps * conv.channels
    x, w = (
        view.restrided(channel=1, axes=(*view.axes[:-1], channels)) for view in (conv.x, conv.w)
    )
    windows = (*outer, Window(last.positions, last.positions))
    return replace(conv, channels=channels, windows=windows, x=x, w=w)
