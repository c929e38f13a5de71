"""Rearranged copies of the tensors of a convolution that do not lie as a GEMM wants them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from graphconv.kernels.common.strided import Strided
from graphconv.kernels.epilogue import Frame
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType, Part, Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.convolution import Convolution


@dataclass(frozen=True)
class Packing:
    """A dense arrangement of `shape` cells with zeros after them. Indices are a view's."""

    shape: Shape
    padded: Shape
    """The counts with the zeros."""
    order: Shape
    """The indices, outermost first."""
    name: str = "nhwc"
    """Ends the name of a copy."""

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [(0, total - count) for count, total in zip(self.shape, self.padded, strict=True)]

    def found_in(self, view: Strided) -> Strided | None:
        """`view` with this arrangement's strides, if they lead to the same cells."""
        if self.shape != self.padded:
            return None
        given = view.strides
        strides = [0] * len(given)
        for place, index in enumerate(self.order):
            strides[index] = math.prod(self.shape[i] for i in self.order[place + 1 :])
        if any(n > 1 and a != b for n, a, b in zip(self.shape, given, strides, strict=True)):
            return None
        outer, _, channel, *axes = strides
        return view.restrided(outer=outer, channel=channel, axes=tuple(axes))


def channels_last(role: str, shape: Shape, padded: Shape) -> Packing:
    """NHWC for "x" and "y", and KRSC for "w"."""
    axes = range(3, len(shape))
    return Packing(shape, padded, (1, 0, *axes, 2) if role == "w" else (0, *axes, 1, 2))


def has_channels_last(conv: Convolution, role: str) -> bool:
    view, shape = conv.view(role), conv.shape(role)
    return channels_last(role, shape, shape).found_in(view) is not None


def _key(view: Strided, packing: Packing) -> Hashable:
    return view.tensor.name, view.offset, view.strides, packing


def packed(builder: Builder, label: str, view: Strided, packing: Packing) -> Strided:
    """An operand in `packing`: itself, a copy that the graph already has, or a new `transpose`."""
    if found := packing.found_in(view) or builder.copies.get(_key(view, packing)):
        return found
    copy = _temporary(builder, label, packing, view.tensor.dtype)
    builder.copy(f"transpose_{label}", "transpose", packing.shape, view, copy, packing.padding)
    builder.copies[_key(view, packing)] = copy
    return copy


def staged(builder: Builder, label: str, view: Strided, packing: Packing) -> Strided:
    """Where to compute a result in `packing`. Call `unpack` afterwards."""
    return packing.found_in(view) or _temporary(builder, label, packing, view.tensor.dtype)


def with_staged_result(builder: Builder, conv: Convolution, packing: Packing) -> Convolution:
    """`conv` with its result in `packing`, and whatever its epilogue reads in step with that."""
    role, epilogue = conv.result_role, conv.epilogue
    stage = staged(builder, conv.labels[role], conv.result, packing)
    if stage.tensor is conv.result.tensor:
        return conv.with_views(**{role: stage})

    def packed_alike(label: str, tensor: Tensor, offset: int, part: Part = ()) -> Strided:
        like = replace(conv.result, tensor=tensor, offset=offset, part=part)
        return packed(builder, label, like, packing)

    if epilogue.addend:
        addend = packed_alike("addend", epilogue.addend, conv.result.offset)
        epilogue = replace(epilogue, addend=addend.tensor)
    if epilogue.chain and (frame := epilogue.frame):
        operands = [frame.from_cell(operand, conv.result.offset) for operand in epilogue.operands]
        for i, operand in enumerate(operands):
            if frame.is_alike(operand):
                copy = packed_alike(f"operand{i}", operand.tensor, operand.offset, operand.part)
                operands[i] = copy
        chain = replace(epilogue.chain, operands=tuple(operands))
        frame = Frame(packing.shape, stage.strides)
        epilogue = replace(epilogue, chain=chain, frame=frame)
    return replace(conv.with_views(**{role: stage}), epilogue=epilogue)


def unpack(builder: Builder, label: str, stage: Strided, view: Strided, packing: Packing) -> None:
    if stage.tensor is not view.tensor:
        builder.copy(f"transpose_{label}", "transpose", packing.shape, stage, view)


def _temporary(builder: Builder, label: str, packing: Packing, dtype: DType) -> Strided:
    name = f"{label}_{packing.name}"
    return builder.temporary_view(name, packing.padded, packing.order, dtype)
