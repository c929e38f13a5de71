"""How a filter moves over one axis of an image."""

from typing import NamedTuple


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
