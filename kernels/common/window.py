"""How a filter moves over one axis of an image."""

from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div


class Window(NamedTuple):
    """One spatial axis. Tap r of position p meets cell `p * stride + r * dilation - padding`.

    `positions` is given, not derived: a transposed convolution can have more cells than its
    windows reach. Cells outside [0, size) are zero.
    """

    size: int
    positions: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def is_pointwise(self) -> bool:
        """Whether the positions are every `stride`th cell, each alone."""
        return (self.taps, self.padding, self.positions) == (1, 0, ceil_div(self.size, self.stride))
