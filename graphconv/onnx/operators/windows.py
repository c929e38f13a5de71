"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from graphconv.kernels.common.divisor import ceil_div

AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")

Pairs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Windows:
    cells: Sequence[int]
    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    explicit: Pairs
    auto_pad: str

    ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")

    @classmethod
    def of(cls, shape: Sequence[int], taps: Sequence[int], **given: Any) -> Self:
        rank = len(shape) - 2
        if len(taps) != rank or [*taps] != (given.get("kernel_shape") or [*taps]):
            raise ValueError(f"a window of {tuple(taps)} does not suit the input or kernel_shape")
        lists = []
        for name, usual in (("strides", [1]), ("dilations", [1]), ("pads", [0, 0])):
            lists.append(values := given.get(name) or usual * rank)
            if len(values) != len(usual) * rank or min(values, default=1) < usual[0]:
                raise ValueError(f"{name} is {values}, which does not suit {rank} spatial axes")
        strides, dilations, pads = lists
        pairs = [*zip(pads[:rank], pads[rank:], strict=True)]
        auto_pad = given["auto_pad"]
        pairs = [(0, 0)] * rank if auto_pad == "VALID" else pairs
        return cls(shape[2:], taps, strides, dilations, pairs, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    def padding(self) -> Pairs:
        if not self.auto_pad.startswith("SAME"):
            return self.explicit
        return [
            halves(max((ceil_div(n, step) - 1) * step + span - n, 0), self.auto_pad)
            for n, step, span in zip(self.cells, self.strides, self.spans, strict=True)
        ]

    def overhangs_with_gaps(self) -> bool:
        """Whether the windows of a dilated axis do not end where its padding does."""
        axes = zip(
            self.cells, self.padding(), self.spans, self.strides, self.dilations, strict=True
        )
        return any(gap > 1 and (n + sum(pair) - span) % step for n, pair, span, step, gap in axes)

    def options(self, padding: Pairs) -> dict[str, Any]:
        return {"stride": self.strides, "dilation": self.dilations, "padding": padding}


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)
