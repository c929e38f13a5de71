"""The environment variables that every call reads."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any


def _reader(name: str) -> Callable[[], Any]:
    """A function that gives the variable as the system holds it, text or bytes, or None.

    For a variable that is not set, `os.environ.get` raises and catches two exceptions, and three
    such look-ups would be a twentieth of a small call.
    """
    environ: Any = os.environ
    if hasattr(environ, "_data") and hasattr(environ, "encodekey"):
        return partial(environ._data.get, environ.encodekey(name))
    return partial(environ.get, name)


_check = _reader("GRAPHCONV_CHECK")
_disable = _reader("GRAPHCONV_DISABLE")
_config = _reader("GRAPHCONV_CONFIG")


def is_checking() -> bool:
    value = _check()
    return bool(value) and os.fsdecode(value) != "0"


def selection_overrides() -> tuple[object, object]:
    """Changes whenever a variable that steers the choice of solver does."""
    return _disable(), _config()
