"""The operands of a driver line: read from files or generated, and dumped."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from graphconv.problem.command import problem_of
from graphconv.problem.flags import FLAGS, Settings
from graphconv.problem.options import channels_first
from graphconv.scheduler.plan.tasks import DType

Array = NDArray[Any]

_FILE_FLAGS = {"x": "in_data", "w": "weights", "bias": "in_bias", "dy": "dout_data"}
_DUMP_NAMES = {
    "x": "in",
    "w": "wei",
    "bias": "bias",
    "dy": "dout",
    "y": "fwd_out",
    "dx": "bwd_din",
    "dw": "bwd_dwei",
    "db": "bwd_db",
}
_NPY_MAGIC = b"\x93NUMPY"
_FEW_CELLS = 8
_FLOAT16_TERMS = 2**14
"""A sum of this many values below 1 is well within float16."""


class Operands:
    """x, w, the bias and dy. Files are read at once, and the rest is generated when first used."""

    def __init__(self, settings: Settings) -> None:
        self.problem = problem = problem_of(settings, "forward")
        self.shapes = {
            "x": problem.input_shape,
            "w": problem.weight_shape,
            "bias": channels_first(problem.output_shape, problem.layout[2])[1:2],
            "dy": problem.output_shape,
        }
        self._arrays = {}
        for name, flag in _FILE_FLAGS.items():
            if path := getattr(settings, flag):
                label = f"{FLAGS[flag].label} {path}"
                stored = _read(label, Path(path), self.shapes[name], _in_files(self._dtype(name)))
                self._arrays[name] = _converted(label, stored, self._dtype(name))

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays[name] = self._generate(name)
        return self._arrays[name]

    def _dtype(self, name: str) -> DType:
        return self.problem.result[2] if name == "bias" else self.problem.dtype

    def _generate(self, name: str) -> Array:
        # A seed per tensor, so that none depends on which others are used.
        rng = np.random.default_rng(list(_FILE_FLAGS).index(name))
        shape, dtype = self.shapes[name], self._dtype(name)
        if self.problem.dtype == INT8:
            return rng.integers(-128, 128, shape, INT8).astype(dtype, copy=False)
        values = rng.random(shape, FLOAT64 if dtype == FLOAT64 else FLOAT32)
        if name in ("w", "bias"):
            values -= 0.5
            if self._may_cancel():
                np.abs(values, out=values)
        values *= self._range(name)
        return values.astype(dtype, copy=False)

    def _sizes(self, name: str) -> tuple[int, int]:
        """The channels of x or dy, and the pixels of each over the whole batch."""
        layout = self.problem.layout[0 if name == "x" else 2]
        batch, channels, *sizes = channels_first(self.shapes[name], layout)
        return channels, batch * math.prod(sizes)

    def _may_cancel(self) -> bool:
        """Errors count against the largest cell, and all of a few signed sums can be near zero."""
        channels, pixels = map(min, self._sizes("x"), self._sizes("dy"))  # padding adds no sums
        return channels * pixels < _FEW_CELLS

    def _range(self, name: str) -> float:
        # Products of MIOpen's ranges would be subnormal in float16.
        size = 1.0 if self.problem.dtype == FLOAT16 else 0.01
        (c, _), (k, pixels) = self._sizes("x"), self._sizes("dy")
        weights = math.prod(self.shapes["w"])
        if name == "bias":  # about the sums' size, so that neither hides a fault in the other
            return size * size * math.sqrt(weights / k)
        if self.problem.dtype != FLOAT16:
            return size
        # dy shrinks so that dw and db do not overflow. w grows to keep dx normal, and x shrinks
        # to leave y as it was.
        dy = _FLOAT16_TERMS / max(pixels, _FLOAT16_TERMS)
        w = 1 / math.sqrt(dy)
        if self._may_cancel():  # then w has one sign, so y and dx grow with their terms
            w *= _FLOAT16_TERMS / max(weights / min(c, k), _FLOAT16_TERMS)
        return {"x": math.sqrt(dy), "w": w, "dy": dy}[name]


def dump(name: str, array: Array, dtype: DType, suffix: str = "", tag: str = "") -> None:
    """Write raw elements of `dtype` to the working directory, under MIOpenDriver's name."""
    file = ".".join(filter(None, (f"dump_{_DUMP_NAMES[name]}{suffix}", tag, "bin")))
    with np.errstate(over="ignore"):
        array.astype(_in_files(dtype), copy=False).tofile(file)


def _in_files(dtype: DType) -> DType:
    """MIOpenDriver keeps int8's bias and results as float32."""
    return FLOAT32 if dtype == INT32 else dtype


def _read(label: str, path: Path, shape: tuple[int, ...], dtype: DType) -> Array:
    needed = math.prod(shape) * dtype.itemsize
    try:
        with path.open("rb") as file:
            if file.peek(len(_NPY_MAGIC)).startswith(_NPY_MAGIC) or path.suffix == ".npy":
                return _read_npy(label, path, shape, dtype)
            size = path.stat().st_size if path.is_file() else None  # a pipe has none
            if size in (None, needed):
                content = file.read(needed + 1)
                size = len(content)
    except OSError as error:
        raise ProblemError(f"{label}: {error.strerror or error}") from None
    if size != needed:
        raise ProblemError(f"{label} has {size} bytes, but {shape} of {dtype} takes {needed}")
    return np.frombuffer(content, dtype).reshape(shape)


def _read_npy(label: str, path: Path, shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        # Mapped, so that a wrong shape is refused before any of it is read.
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises many kinds
        reason = " ".join(str(error).split())[:200]
        raise ProblemError(f"{label} is not a whole .npy file of numbers: {reason}") from None
    if array.shape not in (shape, (math.prod(shape),)):
        raise ProblemError(f"{label} has shape {array.shape}, but this line needs {shape}")
    if dtype == BFLOAT16 and array.dtype == np.dtype("V2"):  # as np.save writes bfloat16
        array = array.view(BFLOAT16)
    elif array.dtype.kind not in "fiu":
        raise ProblemError(f"{label} holds {array.dtype}, but this line needs {dtype}")
    return np.asarray(array).reshape(shape)


def _converted(label: str, stored: Array, dtype: DType) -> Array:
    """A copy, since a dump may overwrite the file. Floats may round, but every value must fit."""
    with np.errstate(invalid="ignore", over="ignore"):
        array = stored.astype(dtype, order="C")
    if dtype in (INT8, INT32) and not np.array_equal(array, stored):
        raise ProblemError(f"{label} must hold whole numbers that fit {dtype}")
    with np.errstate(invalid="ignore"):
        overflows = np.isfinite(stored) & ~np.isfinite(array)
    if overflows.any():
        raise ProblemError(f"{label} holds {stored[overflows][0]}, which does not fit {dtype}")
    return array
