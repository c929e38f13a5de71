"""Copies between host arrays, on several threads when one could not keep up with the link."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from graphconv.scheduler.device.host import usable_cores
from graphconv.scheduler.threads.workers import Workers

HostArray: TypeAlias = npt.NDArray[Any]

_PIECE_BYTES = 2 << 20
_MOST_THREADS = 8


class LastingMemory:
    """The base of an array and of all its views, which keeps `memory` for as long as they last."""

    def __init__(self, memory: object, address: int, size: int) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }


def owner_of(array: HostArray) -> object:
    """The end of `array`'s chain of bases."""
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def is_revocable(array: HostArray) -> bool:
    """Whether the owner of `array`'s memory may free or move it, although `array` is alive.

    A mapping can be closed, and a tensor moved to shared memory, so any unknown owner counts.
    Nothing may read such an array once a cancelled call has raised.
    """
    owner = array if array.base is None else owner_of(array)
    if isinstance(owner, np.ndarray):
        return not owner.flags.owndata
    return not isinstance(owner, (LastingMemory, bytes))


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
        copies = [self.workers.submit(np.copyto, *piece) for piece in rest]
        try:
            np.copyto(*first)
        finally:
            for copy in copies:
                copy.wait()
        for copy in copies:
            copy.result()
