"""The expression that ends an epilogue, and how chain.cl finds its operands' cells."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from graphconv.kernels.common.expression import Expression
from graphconv.kernels.common.strided import Strided

MAX_OPERANDS = 4
"""Each takes registers, and bytes of a kernel's arguments."""


@dataclass(frozen=True)
class Chain:
    """Cell-by-cell operations on a result, which is operand 0. They keep its type."""

    expression: Expression
    operands: tuple[Strided, ...] = ()
    """From operand 1 on, by the result's indices."""


class Digit(NamedTuple):
    """One or more neighbouring indices of a result, with their stride in each tensor."""

    extent: int
    result: int
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Frame:
    """Where a whole result lies in its tensor.

    Each index steps over all the cells of those within it, so a cell's offset tells its indices.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def is_alike(self, operand: Strided) -> bool:
        return all(operand.strides[axis] == self.strides[axis] for axis in self._inner_first())

    def digits(self, operands: tuple[Strided, ...]) -> list[Digit]:
        """As few as tell the operands' cells apart, but at least one; outermost first."""
        digits: list[Digit] = []
        for axis in self._inner_first():
            strides = tuple(operand.strides[axis] for operand in operands)
            digit = Digit(self.shape[axis], self.strides[axis], strides)
            if digits and _continues(digits[-1], digit):
                digits[-1] = digits[-1]._replace(extent=digits[-1].extent * digit.extent)
            else:
                digits.append(digit)
        return digits[::-1] or [Digit(1, 1, (0,) * len(operands))]

    def from_cell(self, operand: Strided, offset: int) -> Strided:
        """`operand`, starting at its cell for the result's at `offset`."""
        rest, start = offset - self.offset, operand.offset
        for digit in self.digits((operand,)):
            value, rest = divmod(rest, digit.result)
            start += value * digit.operands[0]
        return replace(operand, offset=start)

    def _inner_first(self) -> list[int]:
        axes = (axis for axis, extent in enumerate(self.shape) if extent > 1)
        return sorted(axes, key=self.strides.__getitem__)


def _continues(inner: Digit, outer: Digit) -> bool:
    pairs = zip((inner.result, *inner.operands), (outer.result, *outer.operands), strict=True)
    return all(inner.extent * within == across for within, across in pairs)
