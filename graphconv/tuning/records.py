"""Keeps tuning records in the cache folder, one file for each key."""

import itertools
from pathlib import Path

from graphconv.errors import Error
from graphconv.scheduler.device.disk_cache import DiskCache
from graphconv.tuning.record_format import VERSION, Key, Record, format_records, parse_records

RECORD_STORE = DiskCache("tuning", VERSION)
MAX_REMEMBERED = 4096

_unwritten: dict[tuple[Path, Key], Record] = {}
"""What the folder refused. It still serves this process."""
_announced: dict[Key, int] = {}
_generations = itertools.count(1)
_generation = 0


def generation() -> int:
    """Changes when this process learns of new winners, so that plans are made afresh."""
    return _generation


def load_record(key: Key) -> Record:
    """An empty record if none is stored, or none that can be read."""
    if _unwritten and (record := _unwritten.get((RECORD_STORE.folder, key))):
        return record
    value = RECORD_STORE.get(key.text)
    return (None if value is None else _parsed(key.text, value)) or Record(key)


def save_record(record: Record) -> None:
    """Add `record` to what is stored. Between processes that race, the last one wins."""
    record = load_record(record.key).merged(record)
    place = (RECORD_STORE.folder, record.key)
    if _write(record):
        _unwritten.pop(place, None)
    else:
        if len(_unwritten) >= MAX_REMEMBERED:
            _unwritten.clear()
        _unwritten[place] = record
    announce(record)


def announce(record: Record) -> None:
    """Make later calls use `record`, although they may have plans from before it."""
    winners = {entry.solver: entry.config for entry in reversed(record.ranking)}
    summary = hash((record.winner, *sorted(winners.items()), RECORD_STORE.folder))
    if _announced.get(record.key) != summary:
        if len(_announced) >= MAX_REMEMBERED:
            _announced.clear()
        _announced[record.key] = summary
        _renew_plans()


def list_records() -> list[Record]:
    """Every readable record in the folder, for any device and any version of the kernels."""
    records = (_parsed(entry.key, entry.value) for entry in RECORD_STORE.entries())
    return sorted(filter(None, records), key=lambda r: (r.key.device, r.key.problem, r.key.text))


def export_records() -> str:
    return format_records(list_records())


def import_records(text: str | bytes) -> int:
    """Add what `export_records` gave, and count it. Of a damaged text, nothing is added."""
    records = parse_records(text)
    try:
        for record in records:
            if not _write(load_record(record.key).merged(record)):
                raise Error(
                    f"cannot write tuning records to {RECORD_STORE.folder}; "
                    "set GRAPHCONV_CACHE_DIR to a folder that can be written"
                )
            _unwritten.pop((RECORD_STORE.folder, record.key), None)
    finally:
        _renew_plans()
    return len(records)


def clear_records() -> int:
    removed = RECORD_STORE.clear()
    _unwritten.clear()
    _announced.clear()
    _renew_plans()
    return removed


def _renew_plans() -> None:
    global _generation
    _generation = next(_generations)


def _write(record: Record) -> bool:
    return RECORD_STORE.put(record.key.text, format_records([record]).encode())


def _parsed(key_text: str, value: bytes) -> Record | None:
    try:
        records = parse_records(value)
    except Error as error:
        reason = str(error)
    else:
        if [record.key.text for record in records] == [key_text]:
            return records[0]
        reason = "it holds the record of another key"
    RECORD_STORE.reject(key_text, reason)
    return None
