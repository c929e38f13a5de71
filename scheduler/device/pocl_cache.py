"""Finds PoCL a folder for its cache. Without one that it can write, it lists no device."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

logger = logging.getLogger("graphconv")

VARIABLE = "POCL_CACHE_DIR"
_LEAST_FREE_BYTES = 16 << 20

_lock = threading.RLock()


@cache
def pocl_cache() -> Path:
    """PoCL's own choice, or else a private folder that lasts as long as this process."""
    if _unusable_reason(usual := _usual_folder()):
        with suppress(OSError):
            private = tempfile.mkdtemp(prefix="graphconv-pocl-")
            weakref.finalize(pocl_cache, _remove, private, os.getpid())
            return Path(private)
    return usual


@contextmanager
def giving_pocl_a_cache() -> Iterator[None]:
    """PoCL reads the variable once, when the loader or the program first asks for its devices."""
    with _lock:
        if pocl_cache() == _usual_folder():
            yield
            return
        before = os.environ.get(VARIABLE)
        os.environ[VARIABLE] = str(pocl_cache())
        try:
            yield
        finally:
            if before is None:
                del os.environ[VARIABLE]
            else:
                os.environ[VARIABLE] = before


@cache
def warn_of_lost_cache() -> None:
    """For a process that has PoCL. Call it outside `giving_pocl_a_cache`."""
    if reason := _unusable_reason(usual := _usual_folder()):
        logger.warning(
            "PoCL cannot keep its kernels in %s (%s); set %s to a folder that it can write",
            *(usual, reason, VARIABLE),
        )


def _usual_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(VARIABLE) or Path(caches, "pocl", "kcache")).absolute()


def _unusable_reason(folder: Path) -> str | None:
    """PoCL makes what is missing of the path."""
    try:
        existing = next(filter(os.path.exists, (folder, *folder.parents)), folder)
        tempfile.TemporaryFile(dir=existing).close()
        return "its disk is full" if shutil.disk_usage(existing).free < _LEAST_FREE_BYTES else None
    except OSError as error:
        return error.strerror or str(error)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
