"""The contents of constants. Equal ones are one object, which is how plans come to share them."""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.scheduler.threads.fairness import give_way

_SAMPLED_BYTES = 256
_COMPARED_BYTES = 1 << 21
"""At a time, as no other thread runs meanwhile."""

_numbers = itertools.count()
_lock = threading.Lock()
_live: "weakref.WeakValueDictionary[Hashable, Snapshot]" = weakref.WeakValueDictionary()


class Snapshot:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.number = next(_numbers)
        """No other contents ever have it."""
        self._largest: dict[np.dtype[Any], float] = {}

    def largest_magnitude(self, dtype: np.dtype[Any]) -> float:
        if dtype not in self._largest:
            self._largest[dtype] = largest_magnitude(np.frombuffer(self.data, dtype))
        return self._largest[dtype]


def largest_magnitude(floats: NDArray[Any]) -> float:
    """NaN if there is one. Their bits are compared, as NumPy is slow on 16-bit floats."""
    signed, unsigned = (floats.view(f"{kind}{floats.itemsize}") for kind in "iu")
    negative = int(unsigned.max(initial=0)) & np.iinfo(signed.dtype).max
    bits = np.array(max(int(signed.max(initial=0)), negative), signed.dtype)
    return float(bits.view(floats.dtype))


def snapshot_of(array: NDArray[Any]) -> Snapshot:
    """A model passes its weights again for each new shape, and comparing is quicker than hashing.

    So a sample finds the likely match, and only other contents need a digest.
    """
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    step = content.size // _SAMPLED_BYTES | 1  # odd, to meet every byte of a cell
    sample = content.size, content[::step].tobytes()
    found = _live.get(sample)
    if found and _holds(found.data, content):
        return found
    give_way()
    made = Snapshot(content.tobytes())
    digest = hashlib.sha256(made.data).digest()
    with _lock:
        found = _live[sample] = _live.setdefault(digest, made)
    return found


def _holds(data: bytes, content: NDArray[np.uint8]) -> bool:
    """For equal sizes. `startswith` compares in place."""
    for at in range(0, content.size, _COMPARED_BYTES):
        give_way()
        if not data.startswith(content[at : at + _COMPARED_BYTES].data, at):
            return False
    return True
