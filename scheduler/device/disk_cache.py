"""A store of byte strings in a folder that many processes share, on NFS too.

An entry is one file, written whole and renamed into place, so there are no locks. It holds a
format line, a SHA-256 of the rest, the key's length in four bytes, the key and the value.
"""

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

logger = logging.getLogger("graphconv")

_FORMAT = b"graphconv cache entry 1\n"
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_PARTIAL = re.compile(r"[0-9a-f]{32}\.partial")

_warned: set[Path] = set()


def cache_root() -> Path:
    chosen = os.environ.get("GRAPHCONV_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("graphconv")


@dataclass(frozen=True)
class Entry:
    key: str
    value: bytes


@dataclass(frozen=True)
class DiskCache:
    """One section of the cache. Raise `version` when the meaning of its values changes."""

    section: str
    version: int

    @property
    def folder(self) -> Path:
        return cache_root() / f"{self.section}-v{self.version}"

    def get(self, key: str) -> bytes | None:
        entry = _read(self.folder / _file_name(key))
        return None if entry is None else entry.value

    def put(self, key: str, value: bytes) -> bool:
        """Store `value`, and say whether that worked. A folder that refuses only costs speed."""
        folder, encoded = self.folder, key.encode()
        body = len(encoded).to_bytes(4, "little") + encoded + value
        partial = folder / f"{uuid.uuid4().hex}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_FORMAT + hashlib.sha256(body).digest() + body)
            partial.replace(folder / _file_name(key))
        except OSError as error:
            logger.info("cannot write to the cache in %s: %s", folder, error)
            with suppress(OSError):
                partial.unlink()
            return False
        return True

    def reject(self, key: str, reason: str) -> None:
        """Warn, once, that the entry for `key` is intact but its value cannot be used."""
        _warn_once(self.folder / _file_name(key), reason)

    def entries(self) -> Iterator[Entry]:
        """Every intact entry."""
        for path in self._files(_ENTRY):
            if (entry := _read(path)) is not None:
                yield entry

    def clear(self) -> int:
        """Remove the entries, and what killed writers left. Returns the entries removed."""
        for path in self._files(_PARTIAL):
            _remove(path)
        return sum(_remove(path) for path in self._files(_ENTRY))

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        try:
            return sorted(path for path in self.folder.iterdir() if pattern.fullmatch(path.name))
        except OSError:
            return []


def _file_name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()}.entry"


def _read(path: Path) -> Entry | None:
    try:
        if not path.is_file():
            return None
        content = path.read_bytes()
    except OSError as error:
        logger.info("cannot read the cache entry %s: %s", path, error)
        return None
    start = len(_FORMAT) + _DIGEST_BYTES
    body = content[start:]
    if content[:start] != _FORMAT + hashlib.sha256(body).digest():
        _warn_once(path, "it is damaged, or graphconv did not write it")
        return None
    end = 4 + int.from_bytes(body[:4], "little")
    key = body[4:end].decode(errors="replace")
    if _file_name(key) != path.name:
        _warn_once(path, "it belongs to another key")
        return None
    return Entry(key, body[end:])


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def _warn_once(path: Path, reason: str) -> None:
    if path not in _warned:
        _warned.add(path)
        logger.warning("ignoring the cache entry %s: %s", path, reason)
