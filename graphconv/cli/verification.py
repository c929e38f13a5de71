"""Compares a result with the reference, which a folder can keep between runs."""

import hashlib
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphconv.cli.data import Array
from graphconv.cli.terminal import notice
from graphconv.problem.accuracy import WORST_CELL_FACTOR, deviation

CACHE_VERSION = 1
"""Raise it when the reference's values or the files' format change."""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    rms: float
    text: str


def verify(name: str, result: Array, expected: Array, limit: float) -> Verdict:
    found = deviation(result, expected)
    if found.within(limit):
        return Verdict(True, found.rms, f"Verifies OK on CPU reference ({found.rms:g} < {limit:g})")
    if found.rms > limit:
        excess = f"{found.rms:g} > {limit:g} (rms)"
    else:
        excess = f"{found.worst:g} > {WORST_CELL_FACTOR * limit:g} (one cell)"
    at = found.worst_index
    cell = f"{name}{list(at)} is {float(result[at]):.10g}, and should be {expected[at]:.10g}"
    return Verdict(False, found.rms, f"FAILED: {excess}; {cell}")


def cached_reference(
    folder: str, subject: str, operands: Sequence[Array], compute: Callable[[], Array]
) -> Array:
    """`compute()`, or what it gave before for this subject and these operands."""
    if not folder:
        return compute()
    key = hashlib.sha256(subject.encode())
    for operand in operands:
        key.update(operand.reshape(-1).view(np.uint8).data)
    path = Path(folder) / f"reference-v{CACHE_VERSION}-{key.hexdigest()}.npz"
    expected = _load(path)
    if expected is None:
        expected = compute()
        _store(path, expected)
    return expected


def _load(path: Path) -> Array | None:
    if not os.path.isfile(path):
        return None
    try:
        # The archive's checksum catches damage, and the member's name a renamed file.
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            expected: Array = archive[path.stem]
    except Exception:  # zipfile and NumPy raise many kinds
        notice(f"{path} is damaged, so the reference is computed again")
        return None
    return expected


def _store(path: Path, expected: Array) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez(file, **{path.stem: expected})  # type: ignore[arg-type]
        partial.replace(path)
    except OSError as error:
        notice(f"cannot keep the reference in {path.parent}: {error.strerror}")
    finally:
        with suppress(OSError):
            partial.unlink()
