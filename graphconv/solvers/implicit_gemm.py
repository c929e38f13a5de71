"""Convolution as GEMMs that gather their operands as they go."""

import math
from collections.abc import Sequence

from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.geometry import most_phases
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.kernels.reduce.weight_sum import weight_sum_node
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.phases import (
    empty_tiles,
    filled_tiles,
    most_tiles,
    residue_count,
    tiles_gemm,
)
from graphconv.solvers.slicing import fewest_slices
from graphconv.solvers.solver import Algorithm, Solver

_MOST_SEPARATE_TAPS = 128
"""A larger filter may have so many tiles that a launch for each is not worth estimating."""
_MOST_SEARCHED_LAUNCHES = 32
_MOST_TILDA_TILES = 1024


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
        epilogue=conv.epilogue,
    )


def merge_variants(conv: Convolution) -> list[Variant]:
    """With merge=1, the tiles of a backward_data share launches."""
    if conv.direction == "backward_data" and residue_count(conv) > 1:
        few = math.prod(conv.taps) * fewest_slices(conv) <= _MOST_SEPARATE_TAPS
        return [{"merge": 1}, {}] if few else [{"merge": 1}]
    return [{}]


def emit_implicit_gemm(builder: Builder, conv: Convolution) -> None:
    if conv.direction != "backward_data":
        builder.gemm("gemm", window_gemm(conv))
        return
    tiles, residues = filled_tiles(conv), residue_count(conv)
    per_launch = most_phases(builder.target) if builder.option("merge") else 1
    if len(tiles) < residues <= round_up(len(tiles), per_launch):
        tiles += empty_tiles(conv)  # they fit the launches that are needed anyway
    elif len(tiles) < residues:
        builder.fill_result(conv)
    firsts = range(0, len(tiles), per_launch)
    builder.expect(len(firsts) * builder.target.launch_s)
    for index, first in enumerate(firsts):
        if index == _MOST_SEARCHED_LAUNCHES:
            builder = builder.like_last_gemm()
        name, part = ("gemm", None) if len(firsts) == 1 else (f"gemm_tile{first}", index)
        builder.gemm(name, tiles_gemm(conv, tiles[first : first + per_launch], part))


class ImplicitGemmSolver(Solver):
    """Ends in `emit_implicit_gemm`."""

    algorithm = Algorithm.IMPLICIT_GEMM

    def most_gemms(self, conv: Convolution) -> int:
        return most_tiles(conv)


class ImplicitGemm(ImplicitGemmSolver):
    """Reads and writes the operands where they lie.

    A weight gradient over more pixels than a GEMM can count is summed across slices, in the
    workspace. With `direct`, a slow kernel takes it whole and needs none.
    """

    name = "implicit_gemm"
    number = 1000

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        if conv.direction == "backward_weights" and fewest_slices(conv) > 1:
            return [{}, {"direct": 1}]
        return merge_variants(conv)

    def takes_any_batch(self, builder: Builder) -> bool:
        return bool(builder.option("direct"))

    def emit(self, builder: Builder, conv: Convolution) -> None:
        if not builder.option("direct"):
            emit_implicit_gemm(builder, conv)
            return
        node = weight_sum_node(
            builder.prefix + "weight_sum",
            counts=(conv.batch, conv.groups, conv.channels, conv.features),
            windows=conv.windows,
            views=(conv.x, conv.y, conv.w),
            target=builder.target,
        )
        builder.tasks.add(node)


class ImplicitGemmTilda(ImplicitGemmSolver):
    """Always one node for each tile."""

    name = "implicit_gemm_tilda"
    number = 1002
    directions = ("backward_data",)
    aliases = (
        "ConvAsmImplicitGemmV4R1DynamicBwd",
        "ConvAsmImplicitGemmGTCDynamicBwd",
        "ConvAsmImplicitGemmGTCDynamicBwdXdlops",
    )

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        if (tiles := most_tiles(conv) * fewest_slices(conv)) > _MOST_TILDA_TILES:
            return f"it launches up to {_MOST_TILDA_TILES} tiles, and there are {tiles}"
        return None

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        return True

    def emit(self, builder: Builder, conv: Convolution) -> None:
        emit_implicit_gemm(builder, conv)
