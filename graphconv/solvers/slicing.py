"""Runs a solver on one slice of the batch after another."""

import math
from collections.abc import Iterator

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.move.strided_sum import emit_sum_of_parts
from graphconv.problem.limits import MAX_EXTENT
from graphconv.solvers.builder import Builder
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.solver import Solver

MAX_SLICES = 256
"""Slices get 64-bit offsets rather than exceed this, unless `most_images` demands more."""
_MOST_SLICED_LAUNCHES = 1024
_LARGEST_RUNNABLE = 2**36
"""Elements. No device has an allocation that large."""


def most_images(conv: Convolution) -> int:
    """The largest slice whose pixels a kernel can count."""
    return min(conv.batch, MAX_EXTENT // max(math.prod(conv.sizes), math.prod(conv.positions)))


def fewest_slices(conv: Convolution) -> int:
    return ceil_div(conv.batch, most_images(conv)) if conv.batch else 1


def fewest_images(solver: Solver, conv: Convolution) -> int:
    slices = min(ceil_div(_MOST_SLICED_LAUNCHES, solver.most_gemms(conv)), MAX_SLICES)
    if conv.batch * max(conv.x.outer, conv.y.outer) > _LARGEST_RUNNABLE:
        slices = 1  # it will be refused, so spend no time on it
    return min(ceil_div(conv.batch, slices), most_images(conv))


def default_images(solver: Solver, conv: Convolution, target: Target) -> int:
    """What the solver likes, or fewer if that keeps offsets within 32 bits."""
    narrow = target.offset_limit // max(conv.x.outer, conv.y.outer)
    wanted = min(solver.slice_images(conv, target), narrow, most_images(conv))
    images = max(wanted, fewest_images(solver, conv))
    return ceil_div(conv.batch, ceil_div(conv.batch, images))


def emit_sliced(builder: Builder, solver: Solver, conv: Convolution) -> None:
    """Add the whole of `conv`, under `builder.config`."""
    if conv.batch == 0:
        if conv.direction == "backward_weights":
            builder.fill_result(conv)
        return
    images = builder.config.images or default_images(solver, conv, builder.target)
    if images >= conv.batch or solver.takes_any_batch(builder):
        solver.emit(builder, conv)
        return
    pieces = _pieces(builder, conv, images)
    if conv.direction != "backward_weights":
        for scope, piece in pieces:
            solver.emit(scope, piece)
        return

    exact = conv.w.tensor.dtype == accumulator(conv.dtype)
    total = conv.w if exact else _sums_like(builder, "dw_total", conv)
    shape = conv.shape("w")
    for index, (scope, piece) in enumerate(pieces):
        share = _sums_like(scope, "dw_share", conv) if index else total
        solver.emit(scope, piece.with_views(w=share))
        if index:
            emit_sum_of_parts(
                scope.tasks,
                scope.prefix + "accumulate",
                shape,
                source=share,
                destination=total,
                target=scope.target,
                epilogue=Epilogue(addend=total.tensor),
            )
    if not exact:
        builder.copy("cast_dw", "cast", shape, total, conv.w)


def _pieces(
    builder: Builder, conv: Convolution, images: int
) -> Iterator[tuple[Builder, Convolution]]:
    """Gives up early if the slices so far show that the rest would pass the budget."""
    for index in range(ceil_div(conv.batch, images)):
        before_s = builder.estimate_s()
        yield builder.within(f"slice{index}"), conv.batch_slice(index, images)
        after_s, whole_slices_left = builder.estimate_s(), conv.batch // images - index - 1
        # The first slice also pays for what all of them share.
        if index:
            builder.expect(whole_slices_left * (after_s - before_s))


def _sums_like(builder: Builder, name: str, conv: Convolution) -> Strided:
    w = conv.w
    tensor = builder.temporary(name, w.tensor.shape, accumulator(conv.dtype))
    return Strided(tensor, w.strides)
