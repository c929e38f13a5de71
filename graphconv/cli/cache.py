"""`graphconv cache`: the tuning records and compiled kernels on disk."""

from collections.abc import Sequence
from pathlib import Path

from graphconv.cli.status import Status
from graphconv.cli.terminal import print_table, printable
from graphconv.errors import Error, ProblemError
from graphconv.problem.arguments import quoted
from graphconv.scheduler.device.disk_cache import cache_root
from graphconv.scheduler.device.programs import KERNEL_STORE
from graphconv.tuning import records
from graphconv.tuning.record_format import Record

_HEADER = ("device", "winner", "ms", "allow", "workspace limit", "problem")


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
        print_table(_HEADER, [[printable(cell) for cell in _row(record)] for record in stored])


def _row(record: Record) -> tuple[str, ...]:
    key, winner = record.key, record.winner
    age = "" if record.is_current else " (other kernels; unused)"
    return (
        key.device,
        f"{winner.solver if winner else '-'}{age}",
        f"{winner.time_ms:.4f}" if winner else "-",
        ",".join(sorted(key.allow)) or "-",
        "-" if key.workspace_limit is None else str(key.workspace_limit),
        key.problem,
    )


def _import(file: str) -> None:
    try:
        count = records.import_records(Path(file).read_bytes())
    except Error as error:
        raise Error(f"cannot import {file}: {error}") from None
    print(f"Tuning records imported: {count}")
    if unused := sum(not record.is_current for record in records.list_records()):
        print(f"Records for other kernels, which are not used: {unused}. Run find again for those.")
