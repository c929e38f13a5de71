"""Stores a constant filter in the order that the CPU's GEMM kernel reads it."""

from dataclasses import dataclass, replace

from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.strided import gpu_style
from graphconv.scheduler.tasks import Tensor
from graphconv.solvers.builder import Builder


@dataclass(frozen=True, kw_only=True)
class PackingBuilder(Builder):
    """For a convolution whose filter is the same on every run.

    Where the result is channels-last, the kernel's vectors lie along the features, and it would
    transpose the filter again for every block of rows.
    """

    constant: Tensor

    def gemm(self, name: str, gemm: Gemm) -> None:
        super().gemm(name, self._packed(name, gemm) if self._gains(gemm) else gemm)

    def _gains(self, gemm: Gemm) -> bool:
        return (
            not gpu_style(self.target)
            and gemm.gathers
            and len(gemm.phases) == 1
            and gemm.filter.tensor is self.constant
            and gemm.grid.channel == 1 < min(gemm.filter.outer, gemm.features, gemm.term_count)
        )

    def _packed(self, name: str, gemm: Gemm) -> Gemm:
        (phase,) = gemm.phases
        source = replace(gemm.filter, offset=gemm.filter.offset + phase.filter_offset)
        shape = (gemm.features, gemm.groups, gemm.channels, *phase.taps)
        taps = range(3, len(shape))
        order = (1, *taps, 2, 0) if gemm.image.channel == 1 else (1, 2, *taps, 0)
        key = ("packed", source, shape, order)
        if key not in self.copies:
            dtype = source.tensor.dtype
            self.copies[key] = self.temporary_view(f"{name}_filter", shape, order, dtype)
            self.copy(f"{name}_pack", "transpose", shape, source, self.copies[key])
        return replace(gemm, filter=self.copies[key], phases=(replace(phase, filter_offset=0),))
