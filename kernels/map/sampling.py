"""Where the cells of a resized axis come from, in the terms of ONNX's Resize."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

MODES = ("nearest", "linear", "cubic")
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


@dataclass(frozen=True)
class Sampling:
    inputs: int
    outputs: int
    coordinates: str = "half_pixel"
    scale: float | None = None
    """Outputs for each input, where that is not the ratio of the two sizes."""

    def __post_init__(self) -> None:
        if self.coordinates not in COORDINATES:
            raise ValueError(f"coordinates are {self.coordinates!r}; use one of {COORDINATES}")

    def positions(self) -> NDArray[np.float64]:
        """Of each output among the inputs. One division comes last, so that ties are exact."""
        cells = np.arange(self.outputs, dtype=np.float64)
        inputs, outputs = self._ratio()
        if self.coordinates == "asymmetric":
            return cells * inputs / outputs
        if self.coordinates == "align_corners":
            return cells * (self.inputs - 1) / max(self.outputs - 1, 1)
        if self.coordinates == "pytorch_half_pixel" and self.outputs == 1:
            return 0 * cells
        centred = ((2 * cells + 1) * inputs - outputs) / (2 * outputs)
        if self.coordinates == "half_pixel_symmetric":
            return centred + (self.inputs - self.outputs * inputs / outputs) / 2
        return centred

    def _ratio(self) -> tuple[float, float]:
        """Of inputs to outputs. A scale of 1.1 is 10 to 11, since 33 / 1.1 falls short of 30."""
        if self.scale is None:
            return self.inputs, self.outputs
        simple = Fraction(self.scale).limit_denominator(1000)
        return simple.as_integer_ratio()[::-1] if float(simple) == self.scale else (1, self.scale)

    @property
    def keeps_cells(self) -> bool:
        return self.inputs == self.outputs and self.scale in (None, 1)

    def nearest(self, rounding: str) -> NDArray[np.float64]:
        if rounding not in ROUNDINGS:
            raise ValueError(f"the rounding is {rounding!r}; use one of {ROUNDINGS}")
        positions = self.positions()
        if rounding in ("floor", "round_prefer_ceil"):
            cells = np.floor(positions + 0.5 * (rounding != "floor"))
        else:
            cells = np.ceil(positions - 0.5 * (rounding != "ceil"))
        return np.asarray(np.clip(cells, 0, self.inputs - 1))

    def taps(self, mode: str, sharpness: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each output's first input, and weights[tap, output]. Taps outside take the edge's cell.

        `sharpness` is the slope of Keys's cubic at 1.
        """
        positions = self.positions()
        if mode == "linear":
            positions = np.clip(positions, 0, self.inputs - 1)
        below = np.floor(positions)
        past = positions - below
        if mode == "linear":
            return below, np.stack([1 - past, past])
        near, far = np.stack([past, 1 - past]), np.stack([1 + past, 2 - past])
        inner = ((sharpness + 2) * near - (sharpness + 3)) * near**2 + 1
        outer = sharpness * (far - 1) * (far - 2) ** 2
        return below - 1, np.stack([outer[0], *inner, outer[1]])
