"""Convolution as GEMMs that gather their operands as they go."""

import math
from collections.abc import Sequence

from graphconv.kernels.divisor import round_up
from graphconv.kernels.gemm.spec import MAX_PHASES, Axis, Form, Gemm, Phase
from graphconv.kernels.target import Target
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.solver import Algorithm, Solver
from graphconv.solvers.tiles import empty_tiles, filled_tiles, residue_count, tiles_gemm

_MOST_SEPARATE_TAPS = 128
"""A larger filter may have so many tiles that a launch for each is not worth estimating."""


def window_gemm(conv: Convolution) -> Gemm:
    """The one GEMM of a forward or a backward_weights."""
    origin = tuple(-window.padding for window in conv.windows)
    return Gemm(
        Form.GATHER if conv.direction == "forward" else Form.CORRELATE,
        conv.batch,
        conv.groups,
        conv.channels,
        conv.features,
        axes=tuple(Axis(window.size, window.stride, window.dilation) for window in conv.windows),
        phases=(Phase(conv.positions, conv.taps, origin),),
        image=conv.x,
        filter=conv.w,
        grid=conv.y,
        bias=conv.bias,
        addend=conv.addend,
        relu=conv.relu,
    )


def merge_variants(conv: Convolution) -> list[Variant]:
    """With merge=1, the tiles of a backward_data share launches."""
    if conv.direction == "backward_data" and residue_count(conv) > 1:
        return [{"merge": 1}, {}] if math.prod(conv.taps) <= _MOST_SEPARATE_TAPS else [{"merge": 1}]
    return [{}]


def emit_implicit_gemm(builder: Builder, conv: Convolution) -> None:
    if conv.direction != "backward_data":
        builder.gemm("gemm", window_gemm(conv))
        return
    tiles, residues = filled_tiles(conv), residue_count(conv)
    per_launch = MAX_PHASES if builder.option("merge") else 1
    if len(tiles) < residues <= round_up(len(tiles), per_launch):
        tiles += empty_tiles(conv)  # they fit the launches that are needed anyway
    elif len(tiles) < residues:
        builder.fill_result(conv)
    for index, first in enumerate(range(0, len(tiles), per_launch)):
        name = "gemm" if len(tiles) <= per_launch else f"gemm_tile{first}"
        builder.gemm(name, tiles_gemm(conv, tiles[first : first + per_launch], index))


class ImplicitGemm(Solver):
    """Reads and writes the operands where they lie."""

    name = "implicit_gemm"
    number = 1000
    algorithm = Algorithm.IMPLICIT_GEMM

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        return merge_variants(conv)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        emit_implicit_gemm(builder, conv)


class ImplicitGemmTilda(Solver):
    """Always one node for each tile."""

    name = "implicit_gemm_tilda"
    number = 1002
    algorithm = Algorithm.IMPLICIT_GEMM
    directions = ("backward_data",)
    aliases = ("ConvAsmImplicitGemmV4R1DynamicBwd", "ConvAsmImplicitGemmGTCDynamicBwdXdlops")

    def emit(self, builder: Builder, conv: Convolution) -> None:
        emit_implicit_gemm(builder, conv)
