"""The inputs and outputs of `graphconv run`."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import BFLOAT16, is_float
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType

if TYPE_CHECKING:
    from graphconv.onnx import OnnxModel

Array = NDArray[Any]


def read_inputs(
    model: "OnnxModel", files: Sequence[str], shapes: Sequence[str], output: str | None
) -> tuple[dict[str, Array], dict[str, Shape]]:
    """The arrays of --input, and the shapes of the other inputs."""
    paths, sizes = _by_name("--input", files, model), _by_name("--shape", shapes, model)
    given = {name: _read(name, path, model.declared[name].dtype) for name, path in paths.items()}
    if output and os.path.exists(output):
        for name, path in paths.items():
            if os.path.samefile(path, output):
                raise ProblemError(f"--output {output} would replace the file of input {name!r}")
    random = {name: _shape(text) for name, text in sizes.items()}
    for name, declared in model.declared.items():
        if name in given:
            if random.pop(name, given[name].shape) != given[name].shape:
                raise ProblemError(f"--shape contradicts {paths[name]}, of {given[name].shape}")
        elif name in model.host_inputs:
            raise ProblemError(f"the values of {name!r} decide a shape; give them with --input")
        elif name not in random:
            fixed = declared.shape
            if fixed is None or any(isinstance(size, str) for size in fixed[1:]):
                pattern = "x".join(map(str, fixed or ["?"]))
                raise ProblemError(
                    f"input {name!r} has free sizes; give them with --shape {name}={pattern}"
                )
            random[name] = tuple(size if isinstance(size, int) else 1 for size in fixed)
    return given, random


def _by_name(flag: str, texts: Sequence[str], model: "OnnxModel") -> dict[str, str]:
    """Of NAME=VALUE. Both may hold "=", and a model's only input need not be named."""
    found = {}
    for text in texts:
        name = max((n for n in model.inputs if text.startswith(f"{n}=")), key=len, default=None)
        if name is None and (len(model.inputs) != 1 or "=" in text):
            raise ProblemError(f"{flag} {text}: start with one of {[*model.inputs]} and =")
        name, value = (model.inputs[0], text) if name is None else (name, text[len(name) + 1 :])
        if name in found:
            raise ProblemError(f"{flag} is given twice for {name!r}")
        found[name] = value
    return found


def _shape(text: str) -> Shape:
    sizes = re.split(r"\s*[xX,*]\s*", text.strip("()[], ")) if text.strip("()[] ") else []
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise ProblemError(f"--shape has {text!r}; give whole numbers, as in 1x3x224x224")
    return tuple(map(int, sizes))


def _read(name: str, path: str, dtype: DType) -> Array:
    """A .npy file, or the array of that name in a .npz file, or its only one."""
    try:
        stored = np.load(path, mmap_mode="r")  # mapped, so that a header cannot claim terabytes
        if isinstance(stored, np.memmap):
            if os.path.getsize(path) != stored.offset + stored.nbytes:
                raise ValueError  # as after a copy in text mode, which shifts the cells
        else:
            with stored:
                if name not in stored and len(stored) != 1:
                    raise ProblemError(f"{path} has the arrays {[*stored]}, and no {name!r}")
                stored = stored[name if name in stored else next(iter(stored))]
        if not isinstance(stored, np.ndarray):
            raise ValueError
    except ProblemError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ProblemError(
            f"{path} is not a whole .npy or .npz file of numbers; write it with numpy.save"
        ) from None
    # These files have no bfloat16.
    return stored.astype(dtype) if dtype == BFLOAT16 and stored.dtype == "f4" else np.array(stored)


def random_input(shape: Shape, dtype: DType, seed: int) -> Array:
    """Integers are 0 or 1, which nearly every index and mask may be."""
    rng = np.random.default_rng(seed)
    cells = (
        rng.standard_normal(shape, np.float32) if is_float(dtype) else rng.integers(2, size=shape)
    )
    return np.asarray(cells, dtype)


def summary(array: Array) -> dict[str, Any]:
    """`min` and `max` are of the finite cells."""
    finite = array[np.isfinite(array)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    described = {"shape": array.shape, "dtype": array.dtype.name, "min": low, "max": high}
    return described | {"nonfinite": array.size - finite.size}


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """As numpy.savez, which could not take an output called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
