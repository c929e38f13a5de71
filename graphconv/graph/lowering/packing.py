"""Stores a constant filter in the order that the CPU's GEMM kernel reads it."""

from dataclasses import dataclass, replace

from graphconv.kernels.common.strided import gpu_style
from graphconv.kernels.gemm.cpu.backend import takes_panels
from graphconv.kernels.gemm.cpu.blocks import CpuConfig
from graphconv.kernels.gemm.spec import Gemm
from graphconv.solvers.builder import Builder

_PANEL_FEATURES = 128
_LEAST_BYTES = 32 << 10
"""A smaller filter stays in the nearest cache, in any order."""
_LEAST_ROWS = 12
"""With fewer, the kernel does better to read the filter in place, along its terms."""


@dataclass(frozen=True)
class PackingBuilder(Builder):
    """For a convolution whose `weights` are the same on every run.

    Where the result is channels-last, the kernel's vectors lie along the features. It would
    gather and transpose the filter again for every block of rows.
    """

    def gemm(self, name: str, gemm: Gemm) -> None:
        super().gemm(name, self._packed(name, _in_panels(gemm)) if self._gains(gemm) else gemm)

    def _gains(self, gemm: Gemm) -> bool:
        config, weights = self.config.gemm, gemm.filter.tensor
        return (
            not gpu_style(self.target)
            and not (isinstance(config, CpuConfig) and config.transposed)
            and not takes_panels(gemm, self.target)
            and gemm.gathers
            and len(gemm.phases) == 1
            and weights is self.weights
            and weights.nbytes >= _LEAST_BYTES
            and gemm.rows >= _LEAST_ROWS
            and gemm.grid.channel == 1 < min(gemm.filter.outer, gemm.features, gemm.term_count)
        )

    def _packed(self, name: str, gemm: Gemm) -> Gemm:
        (phase,) = gemm.phases
        source = replace(gemm.filter, offset=gemm.filter.offset + phase.filter_offset)
        shape = (gemm.features, gemm.groups, gemm.channels, *phase.taps)
        taps = range(3, len(shape))
        order = (1, *taps, 2, 0) if gemm.image.channel == 1 else (1, 2, *taps, 0)
        key = ("packed", source, shape, order)  # the slices of a batch share it
        if key not in self.copies:
            dtype = source.tensor.dtype
            self.copies[key] = self.temporary_view(f"{name}_filter", shape, order, dtype)
            self.copy(f"{name}_pack", "transpose", shape, source, self.copies[key])
        return replace(gemm, filter=self.copies[key], phases=(replace(phase, filter_offset=0),))


def _in_panels(gemm: Gemm) -> Gemm:
    """As groups that all read one image, so that each work-item's weights are one run of memory."""
    panels, rest = divmod(gemm.features, _PANEL_FEATURES)
    if gemm.groups > 1 or panels < 2 or rest:
        return gemm
    return replace(
        gemm,
        groups=panels,
        features=_PANEL_FEATURES,
        image=gemm.image.restrided(group=0),
        filter=gemm.filter.restrided(group=_PANEL_FEATURES * gemm.filter.outer),
        grid=gemm.grid.restrided(group=_PANEL_FEATURES * gemm.grid.channel),
    )
