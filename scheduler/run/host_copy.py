"""Copies between host arrays, on several threads when one could not keep up with the link."""

from concurrent.futures import wait
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from graphconv.scheduler.device.process import usable_cores
from graphconv.scheduler.threads.workers import Workers

HostArray: TypeAlias = npt.NDArray[Any]

_PIECE_BYTES = 2 << 20
_MOST_THREADS = 8


class LastingMemory:
    """An array's base whose memory stays in place for as long as it is referenced."""


def is_revocable(array: HostArray) -> bool:
    """Whether the owner of `array`'s memory may free or move it, although `array` is alive.

    A mapping can be closed, and a tensor moved to shared memory, so any unknown owner counts.
    Nothing may read such an array once a cancelled call has raised.
    """
    while (base := array.base) is not None:
        if not isinstance(base, np.ndarray):
            return not isinstance(base, (LastingMemory, bytes))
        array = base
    return not array.flags.owndata


class HostCopier:
    def __init__(self) -> None:
        cores = usable_cores()
        self._pieces = min(max(cores // 2, 1), _MOST_THREADS)
        # An upload and a download copy at the same time, and each calling thread takes a piece.
        self.workers = Workers("copy", max(2 * (self._pieces - 1), 1))

    def copy(self, target: HostArray, source: HostArray) -> None:
        """Both have one shape and type, in any strides and byte order."""
        if target.dtype == source.dtype and target.dtype.kind == "V" and target.itemsize <= 2:
            # NumPy holds the GIL while it copies a type that it does not know.
            bits = f"u{target.itemsize}"
            target, source = target.view(bits), source.view(bits)
        pieces = min(self._pieces, target.nbytes // _PIECE_BYTES)
        if pieces < 2:
            np.copyto(target, source)
            return
        if target.flags.c_contiguous and source.flags.c_contiguous:
            target, source = target.reshape(-1), source.reshape(-1)
        axis = next((i for i, n in enumerate(target.shape) if n >= pieces), 0)
        first, *rest = zip(
            np.array_split(target, pieces, axis), np.array_split(source, pieces, axis), strict=True
        )
        futures = [self.workers.submit(np.copyto, *piece) for piece in rest]
        try:
            np.copyto(*first)
        finally:
            wait(futures)
        for future in futures:
            future.result()
