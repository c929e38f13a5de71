"""Keeps tuning records in the cache folder: one file for each problem on each device."""

import itertools
import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from graphconv.errors import Error
from graphconv.scheduler.device.disk_cache import DiskCache
from graphconv.tuning.record_format import Key, Measurement, Record, format_records, parse_records

RECORD_STORE = DiskCache("tuning", 2)
FIRST_STORE = DiskCache("tuning", 1)
"""It has a file for each record, and no digests of programs: so it is listed, but never applies."""
MAX_REMEMBERED = 4096

_unwritten: dict[tuple[Path, str], list[Record]] = {}
"""What the folder refused. It still serves this process."""
_announced: dict[str, int] = {}
_generations = itertools.count(1)
_generation = 0


def generation() -> int:
    """Changes when this process learns of new winners, so that plans are made afresh."""
    return _generation


def may_have_records() -> bool:
    """Far quicker than naming a subject, and most programs never tune."""
    return bool(_unwritten) or os.path.isdir(RECORD_STORE.folder)


def load_records(subject: str) -> list[Record]:
    """Those that can be read, the last saved last."""
    if _unwritten and (records := _unwritten.get((RECORD_STORE.folder, subject))):
        return records
    value = RECORD_STORE.get(subject)
    return [] if value is None else _parsed(RECORD_STORE, subject, value)


def save_record(record: Record, outdated: Collection[Measurement] = ()) -> None:
    """Add `record` to what is stored under its key, of which `outdated` goes.

    Between processes that race, the last one wins.
    """
    subject = record.key.subject
    stored = load_records(subject)
    kept = (_without(old, outdated) if old.key == record.key else old for old in stored)
    records, place = _merged([*kept, record]), (RECORD_STORE.folder, subject)
    if _write(subject, records):
        _unwritten.pop(place, None)
    else:
        if len(_unwritten) >= MAX_REMEMBERED:
            _unwritten.clear()
        _unwritten[place] = records
    _announce(subject, records)


def announce(key: Key) -> None:
    """Make later calls use what is stored, although they may have plans from before it."""
    _announce(key.subject, load_records(key.subject))


def list_records() -> list[Record]:
    """Every readable record in the folder, for any device and any version of the kernels."""
    records = _merged(
        record
        for store in (FIRST_STORE, RECORD_STORE)
        for entry in store.entries()
        for record in _parsed(store, entry.key, entry.value)
    )
    return sorted(records, key=lambda r: (r.key.device, r.key.problem, r.key.text))


def export_records() -> str:
    return format_records(list_records())


def import_records(text: str | bytes) -> int:
    """Add what `export_records` gave, and count it. Of a damaged text, nothing is added."""
    records = parse_records(text)
    by_subject: dict[str, list[Record]] = {}
    for record in records:
        by_subject.setdefault(record.key.subject, []).append(record)
    try:
        for subject, new in by_subject.items():
            if not _write(subject, _merged([*load_records(subject), *new])):
                raise Error(
                    f"cannot write tuning records to {RECORD_STORE.folder}; "
                    "set GRAPHCONV_CACHE_DIR to a folder that can be written"
                )
            _unwritten.pop((RECORD_STORE.folder, subject), None)
    finally:
        _renew_plans()
    return len(records)


def clear_records() -> int:
    count = len(list_records())
    RECORD_STORE.clear()
    FIRST_STORE.clear()
    _unwritten.clear()
    _announced.clear()
    _renew_plans()
    return count - len(list_records())


def _without(record: Record, outdated: Collection[Measurement]) -> Record:
    searched = {s: d for s, d in record.searched.items() if all(m.solver != s for m in outdated)}
    kept = tuple(entry for entry in record.measurements if entry not in outdated)
    return replace(record, measurements=kept, searched=searched)


def _merged(records: Iterable[Record]) -> list[Record]:
    by_key: dict[Key, Record] = {}
    for record in records:
        older = by_key.pop(record.key, None)
        by_key[record.key] = older.merged(record) if older else record
    return list(by_key.values())


def _announce(subject: str, records: Iterable[Record]) -> None:
    orders = ((r.key, *((m.solver, m.config) for m in r.ranking)) for r in records)
    summary = hash((frozenset(orders), RECORD_STORE.folder))
    if _announced.get(subject) != summary:
        if len(_announced) >= MAX_REMEMBERED:
            _announced.clear()
        _announced[subject] = summary
        _renew_plans()


def _renew_plans() -> None:
    global _generation
    _generation = next(_generations)


def _write(subject: str, records: Iterable[Record]) -> bool:
    return RECORD_STORE.put(subject, format_records(records).encode())


def _parsed(store: DiskCache, name: str, value: bytes) -> list[Record]:
    try:
        records = parse_records(value)
    except Error as error:
        reason = str(error)
    else:
        if {r.key.text if store is FIRST_STORE else r.key.subject for r in records} == {name}:
            return records
        reason = "it holds the record of another key"
    store.reject(name, reason)
    return []
