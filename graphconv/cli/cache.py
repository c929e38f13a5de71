"""`graphconv cache`: the tuning records and compiled kernels on disk."""

from collections.abc import Sequence
from pathlib import Path

from graphconv.cli.status import Status
from graphconv.cli.terminal import print_table, printable
from graphconv.errors import Error, ProblemError
from graphconv.problem.arguments import quoted
from graphconv.scheduler.device.choice import devices
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.disk_cache import cache_root
from graphconv.scheduler.device.programs import KERNEL_STORE
from graphconv.selection.stored import applies_on
from graphconv.tuning import records
from graphconv.tuning.record_format import Record, parse_records

_HEADER = ("device", "winner", "ms", "allow", "workspace limit", "problem")
_STALE, _ELSEWHERE = "stale", "another device or driver"


def run_cache(words: Sequence[str]) -> Status:
    match words:
        case [] | ["show"]:
            _show()
        case ["export", file]:
            Path(file).write_text(records.export_records(), encoding="utf-8")
            print(f"Tuning records exported: {len(records.list_records())}")
        case ["import", file]:
            _import(file)
        case ["clear"] | ["clear", "records" | "kernels"]:
            if "kernels" not in words:
                print(f"Tuning records removed: {records.clear_records()}")
            if "records" not in words:
                print(f"Compiled kernels removed: {KERNEL_STORE.clear()}")
        case _:
            raise ProblemError(
                "cache takes show, export FILE, import FILE or clear [records | kernels], "
                f"not {quoted(' '.join(words))}"
            )
    return Status.PASSED


def _show() -> None:
    sizes = [len(entry.value) for entry in KERNEL_STORE.entries()]
    stored = records.list_records()
    print(f"Folder: {cache_root()}")
    print(f"Compiled kernels: {len(sizes)} ({sum(sizes) / 2**20:.1f} MiB)")
    print(f"Tuning records: {len(stored)}")
    if stored:
        pairs = zip(stored, _obstacles(stored), strict=True)
        print_table(_HEADER, [[printable(cell) for cell in _row(*pair)] for pair in pairs])


def _obstacles(stored: Sequence[Record]) -> list[str]:
    """For each record, why it does not apply on this machine, or nothing."""
    try:
        here = [describe(device) for device in devices()] if stored else []
    except Error:
        here = []
    named = {(info.name, info.compute_units, info.driver): info for info in here}

    def obstacle(record: Record) -> str:
        key = record.key
        if (info := named.get((key.device, key.compute_units, key.driver))) is None:
            return _ELSEWHERE
        return "" if applies_on(record, info) else _STALE

    return list(map(obstacle, stored))


def _row(record: Record, obstacle: str) -> tuple[str, ...]:
    key, winner = record.key, record.winner
    return (
        key.device,
        (winner.solver if winner else "-") + (obstacle and f" ({obstacle}; unused)"),
        f"{winner.time_ms:.4f}" if winner else "-",
        ",".join(sorted(key.allow)) or "-",
        "-" if key.workspace_limit is None else str(key.workspace_limit),
        key.problem + " (constant filter)" * key.constant_filter,
    )


def _import(file: str) -> None:
    text = Path(file).read_bytes()
    try:
        count = records.import_records(text)
    except Error as error:
        raise Error(f"cannot import {file}: {error}") from None
    obstacles = _obstacles(parse_records(text))
    print(f"Tuning records imported: {count}")
    if any(obstacles):
        print(f"Of those, {obstacles.count('')} apply here.")
    if elsewhere := obstacles.count(_ELSEWHERE):
        print(f"Records for another device or driver, which are kept but not used: {elsewhere}.")
    if stale := obstacles.count(_STALE):
        print(f"Records for other kernels, which are not used: {stale}. Run find again for those.")
