"""What each variant of `implicit_gemm_nhwc` provides."""

import math
from abc import ABC, abstractmethod

from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import INT8_CHANNELS
from graphconv.problem.limits import MAX_EXTENT
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.repack import has_channels_last


class Arrangement(ABC):
    """One way to rearrange the tensors around the GEMM."""

    parameter: str
    """Chooses it, when not zero."""

    @abstractmethod
    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        """The settings with which it may pay: none if it does not apply."""

    def applies_in_tf32(self, conv: Convolution) -> list[Variant]:
        """Further settings, for TF32 through Hopper's copy engine."""
        return []

    @abstractmethod
    def emit(self, builder: Builder, conv: Convolution) -> None:
        """As `Solver.emit`."""


def can_pad(conv: Convolution) -> bool:
    """False if padding the channels could take a sum past the limit."""
    terms = max(conv.channels, conv.features) * math.prod(conv.taps)
    return terms * INT8_CHANNELS <= MAX_EXTENT


def with_in_place(conv: Convolution, variants: list[Variant]) -> list[Variant]:
    """With `in_place`, the GEMM writes a channels-first result itself."""
    if conv.direction == "backward_weights" or has_channels_last(conv, conv.result_role):
        return variants
    return [*variants, *({**variant, "in_place": 1} for variant in variants)]
