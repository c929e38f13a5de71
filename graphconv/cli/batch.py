"""`graphconv batch FILE`: every distinct driver line of a log."""

import asyncio
import json
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphconv.cli.driver import Driver, Line, check_output_files, open_driver
from graphconv.cli.logs import LogLine, driver_lines, without_times
from graphconv.cli.results import Outcome, Result
from graphconv.cli.status import EXPECTED_ERRORS, Status, diagnose
from graphconv.cli.terminal import notice, print_table, printable, progress_bar
from graphconv.errors import ProblemError
from graphconv.problem.arguments import make_settings, read_flags, split_line
from graphconv.problem.flags import FLAGS, Settings

_SWITCHES = {flag.long for flag in FLAGS.values() if flag.parse is None}
# A log comes from anywhere. It may say what to compute, but not where to read, write or run.
_IGNORED_IN_LOGS = {name for name, flag in FLAGS.items() if flag.is_path or flag.parse is None} | {
    "dump_output",
    "device",
}
_HEADER = (
    "line",
    "count",
    "status",
    "direction",
    "solver",
    "ms",
    "GFLOP/s",
    "workspace",
    "rms",
    "command",
)


@dataclass
class Entry:
    """A distinct line."""

    text: str
    words: list[str]
    number: int
    """That of its first line."""
    count: int = 0
    outcome: Outcome | None = None

    @property
    def command(self) -> str:
        return f"graphconv {self.text}"


async def run_batch(words: Sequence[str]) -> Status:
    file, overrides = _arguments(words)
    options = make_settings("conv", overrides)
    check_output_files(options)
    entries, skipped = _entries(_read(file))
    not_run = _not_run(skipped)
    if not entries:
        raise ProblemError(
            f"{'standard input' if file == '-' else file} holds no driver line, "
            "such as 'MIOpenDriver conv -n 16 ...' or 'graphconv conv -n 16 ...'"
            + (not_run and f". {not_run}")
        )
    async with open_driver(options, say=lambda _: None) as driver:
        try:
            await _run_entries(driver, entries, overrides)
        finally:  # after Ctrl-C too: hours of results may be at stake
            _report(entries, options.json)
            if not_run:
                print(not_run, file=sys.stderr if options.json else sys.stdout)
    return max(entry.outcome.status for entry in entries if entry.outcome)


def _arguments(words: Sequence[str]) -> tuple[str, dict[str, str]]:
    rest = [word for word in words if word not in _SWITCHES]
    if not rest or (rest[0].startswith("-") and rest[0] != "-"):
        raise ProblemError("batch needs a FILE, or - for standard input, before its flags")
    return rest[0], read_flags([*rest[1:], *(word for word in words if word in _SWITCHES)])


def _read(file: str) -> bytes:
    return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()


def _entries(log: bytes) -> tuple[list[Entry], list[LogLine]]:
    """The distinct convolutions, and the lines that are skipped."""
    entries: dict[str, Entry] = {}
    skipped = []
    for line in driver_lines(log):
        if line.skipped_as:
            skipped.append(line)
            continue
        try:
            words, refusal = without_times(split_line(line.text)), None
            text = shlex.join(words)
        except ProblemError as error:
            words, refusal = [], Outcome(*diagnose(error))
            text = " ".join(line.text.split())
        entry = entries.setdefault(text, Entry(text, words, line.number, outcome=refusal))
        entry.count += line.repeats
    return list(entries.values()), skipped


def _not_run(skipped: Sequence[LogLine]) -> str:
    kinds: dict[str, list[LogLine]] = {}
    for line in skipped:
        kinds.setdefault(line.skipped_as[:40], []).append(line)
    counts = ", ".join(
        f"{sum(line.repeats for line in lines)} {kind} "
        f"({'from line' if len(lines) > 1 else 'line'} {lines[0].number})"
        for kind, lines in kinds.items()
    )
    return counts and f"Not run: {counts}"


async def _run_entries(driver: Driver, entries: list[Entry], overrides: Mapping[str, str]) -> None:
    outcomes: dict[Settings, Outcome] = {}  # different spellings of one line run once
    warned: set[str] = set()

    def warn(message: str) -> None:
        if message not in warned:
            warned.add(message)
            notice(f"line {entry.number}: {message}")

    with progress_bar("Driver lines", len(entries)) as advance:
        for entry in entries:
            try:
                if entry.outcome is None:
                    settings = _settings(entry, overrides)
                    if settings not in outcomes:
                        tag = f"line{entry.number}" * (len(entries) > 1)
                        outcomes[settings] = await driver.run(Line(settings, warn), tag)
                    entry.outcome = outcomes[settings]
            except EXPECTED_ERRORS as error:
                entry.outcome = Outcome(*diagnose(error))
            if entry.outcome.message:
                notice(f"line {entry.number}: {entry.outcome.message}")
            advance()
            await asyncio.sleep(0)  # a dry run awaits nothing else, and Ctrl-C acts at an await


def _settings(entry: Entry, overrides: Mapping[str, str]) -> Settings:
    sub_command, *words = entry.words
    own = {name: text for name, text in read_flags(words).items() if name not in _IGNORED_IN_LOGS}
    return make_settings(
        sub_command, own | dict(overrides), lambda text: notice(f"line {entry.number}: {text}")
    )


def _report(entries: Sequence[Entry], as_json: bool) -> None:
    done = [(entry, entry.outcome) for entry in entries if entry.outcome]
    if as_json:
        objects = [
            outcome.as_json(entry.command, entry.count) | {"line": entry.number}
            for entry, outcome in done
        ]
        print(json.dumps(objects, indent=1))
        return
    rows = [
        (str(entry.number), str(entry.count), *cells)
        for entry, outcome in done
        for cells in [_cells(result) for result in outcome.results]
        or [_blank_cells(entry, outcome)]
    ]
    print_table(_HEADER, rows, last_is_optional=True)
    counts = Counter(outcome.status_name for _, outcome in done)
    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"Distinct lines: {len(entries)} ({summary or 'none run'})")


def _cells(result: Result) -> tuple[str, ...]:
    timing, verdict = result.timing, result.verdict
    return (
        "FAILED" if result.failed else "ok",
        result.direction,
        result.solver,
        f"{timing.kernel_ms:.4f}" if timing else "-",
        f"{timing.billions_per_second(result.flops):.1f}" if timing else "-",
        str(result.workspace_bytes),
        f"{verdict.rms:.1e}" if verdict else "-",
        result.command.removeprefix("graphconv "),
    )


def _blank_cells(entry: Entry, outcome: Outcome) -> tuple[str, ...]:
    return (outcome.status_name.replace("failed", "FAILED"), *"-" * 6, printable(entry.text))
