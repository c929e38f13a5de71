"""What a tuning record holds, and its JSON form. Reading one raises only `graphconv.Error`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from graphconv.errors import Error

FORMAT = "graphconv tuning records"
VERSION = 1
_LONGEST_TEXT = 2000
_OPTIONAL = ("constant_filter", "programs")


class Depth(IntEnum):
    """How far a solver has been searched."""

    DEFAULT = 0
    QUICK = 1
    FULL = 2


@dataclass(frozen=True)
class Key:
    device: str
    compute_units: int
    driver: str
    problem: str
    """As a driver line, with no bias or activation."""
    allow: tuple[str, ...]
    workspace_limit: int | None
    backend: str | None
    """The one that was forced."""
    excluded: tuple[str, ...]
    """Back ends that the driver could not build."""
    kernels: str
    """A digest of the sources that took the measurements."""
    constant_filter: bool = False
    """Whether it ran as in a graph, where work on the filter alone is done beforehand."""

    @property
    def text(self) -> str:
        return json.dumps(_without_defaults(vars(self)), sort_keys=True)

    @property
    def subject(self) -> str:
        """What is left without the options of a search. Its records share a file."""
        fields = (self.device, self.compute_units, self.driver, self.backend, self.excluded)
        return json.dumps([*fields, self.problem])


@dataclass(frozen=True)
class Measurement:
    solver: str
    config: str
    time_ms: float | None
    """None if the result was wrong."""
    programs: str | None = None
    """A digest of what ran. Without one, the time holds only for the sources in its key."""


@dataclass(frozen=True)
class Record:
    key: Key
    measurements: tuple[Measurement, ...] = ()
    searched: Mapping[str, Depth] = field(default_factory=dict)
    """By solver, the deepest search that ran out of configurations or of time."""

    @property
    def ranking(self) -> list[Measurement]:
        """The measurements that had a right result, fastest first."""
        timed = (entry for entry in self.measurements if entry.time_ms is not None)
        return sorted(timed, key=lambda entry: entry.time_ms or 0.0)

    @property
    def winner(self) -> Measurement | None:
        return next(iter(self.ranking), None)

    def merged(self, newer: "Record") -> "Record":
        both = {(m.solver, m.config): m for m in (*self.measurements, *newer.measurements)}
        depths = sorted([*self.searched.items(), *newer.searched.items()])
        return Record(self.key, tuple(both.values()), dict(depths))


@cache
def kernels_version() -> str:
    """A digest of the kernels and solvers, which keeps the records of releases apart."""
    digest = hashlib.sha256()
    for package in ("graphconv.kernels", "graphconv.solvers"):
        for source in _sources(files(package)):
            digest.update(source.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


def _sources(folder: Traversable) -> Iterator[Traversable]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".cl", ".py")):
            yield entry
        elif entry.is_dir():
            yield from _sources(entry)


def _without_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}


def format_records(records: Iterable[Record]) -> str:
    entries = [
        {
            "key": _without_defaults(vars(record.key)),
            "measurements": [_without_defaults(vars(entry)) for entry in record.measurements],
            "searched": {solver: depth.name.lower() for solver, depth in record.searched.items()},
        }
        for record in records
    ]
    return json.dumps({"format": FORMAT, "version": VERSION, "records": entries}, indent=1) + "\n"


def parse_records(text: str | bytes) -> list[Record]:
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise Error(f"the tuning records are not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error("this is not a file of tuning records; `graphconv cache export` writes them")
    if (version := _field(document, "version", int)) != VERSION:
        raise Error(
            f"the tuning records have format version {version}, and this graphconv reads "
            f"version {VERSION}; upgrade it, or tune again"
        )
    return [_record(entry) for entry in _field(document, "records", list)]


def _record(entry: object) -> Record:
    key = _field(entry, "key", dict)
    depths = {depth.name.lower(): depth for depth in Depth}
    searched = _field(entry, "searched", dict)
    for solver in searched:
        if _text(searched, _checked_text("searched", solver)) not in depths:
            raise _damaged("searched", f"one of {', '.join(depths)} for each solver")
    return Record(
        Key(
            device=_text(key, "device"),
            compute_units=_field(key, "compute_units", int),
            driver=_text(key, "driver"),
            problem=_text(key, "problem"),
            allow=_texts(key, "allow"),
            workspace_limit=_field(key, "workspace_limit", int, type(None)),
            backend=_field(key, "backend", str, type(None)) and _text(key, "backend"),
            excluded=_texts(key, "excluded"),
            kernels=_text(key, "kernels"),
            constant_filter="constant_filter" in key and _field(key, "constant_filter", bool),
        ),
        tuple(map(_measurement, _field(entry, "measurements", list))),
        {solver: depths[name] for solver, name in searched.items()},
    )


def _measurement(entry: Any) -> Measurement:
    time_ms = _field(entry, "time_ms", float, int, type(None))
    if time_ms is not None and not 0 <= time_ms < 2**64:
        raise _damaged("time_ms", "a time in milliseconds")
    programs = _text(entry, "programs") or None if "programs" in entry else None
    return Measurement(_text(entry, "solver"), _text(entry, "config"), time_ms, programs)


def _field(owner: object, name: str, *kinds: type) -> Any:
    if not isinstance(owner, dict) or name not in owner or type(owner[name]) not in kinds:
        raise _damaged(name, f"present, and of type {kinds[0].__name__}")
    return owner[name]


def _text(owner: object, name: str) -> str:
    return _checked_text(name, _field(owner, name, str))


def _texts(owner: object, name: str) -> tuple[str, ...]:
    return tuple(sorted(_checked_text(name, value) for value in _field(owner, name, list)))


def _checked_text(name: str, value: object) -> str:
    if not (isinstance(value, str) and len(value) <= _LONGEST_TEXT and value.isprintable()):
        raise _damaged(name, "short, printable text")
    return value


def _damaged(name: str, wanted: str) -> Error:
    return Error(f"a tuning record is damaged: its {name!r} must be {wanted}")
