"""Cache keys for arguments that have not been checked yet."""

from typing import Any

import numpy as np

from graphconv.selection.solution import Solution

_PLAIN = frozenset({int, str, type(None)})
_COLLECTIONS = frozenset({tuple, list, set, frozenset})
_DEEPEST = 4


def spelling(value: Any, depth: int = 0) -> Any:
    """Equal only for values that every check treats alike: 1, 1.0 and True all differ.

    A value of any other type gets a key that equals nothing, and so is checked afresh.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size <= 8:
        return np.ndarray, spelling(value.tolist(), depth)
    if isinstance(value, tuple) or kind in _COLLECTIONS:
        if depth < _DEEPEST:
            return kind, *[spelling(entry, depth + 1) for entry in value]
    elif isinstance(value, bool | str | np.integer | np.bool_ | Solution):
        return kind, value
    return object()
