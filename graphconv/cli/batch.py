"""`graphconv batch FILE`: every distinct driver line of a log."""

import asyncio
import json
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphconv.cli.driver import Driver, Line, check_output_files, open_driver
from graphconv.cli.logs import driver_lines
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
    numbers: list[int] = field(default_factory=list)
    outcome: Outcome | None = None

    @property
    def command(self) -> str:
        return f"graphconv {self.text}"


async def run_batch(words: Sequence[str]) -> Status:
    file, overrides = _arguments(words)
    options = make_settings("conv", overrides)
    check_output_files(options)
    entries = _entries(_read(file))
    if not entries:
        raise ProblemError(
            f"{'standard input' if file == '-' else file} holds no driver line, "
            "such as 'MIOpenDriver conv -n 16 ...' or 'graphconv conv -n 16 ...'"
        )
    async with open_driver(options, say=lambda _: None) as driver:
        try:
            await _run_entries(driver, entries, overrides)
        finally:  # after Ctrl-C too: hours of results may be at stake
            _report(entries, options.json)
    return max(entry.outcome.status for entry in entries if entry.outcome)


def _arguments(words: Sequence[str]) -> tuple[str, dict[str, str]]:
    rest = [word for word in words if word not in _SWITCHES]
    if not rest or (rest[0].startswith("-") and rest[0] != "-"):
        raise ProblemError("batch needs a FILE, or - for standard input, before its flags")
    return rest[0], read_flags([*rest[1:], *(word for word in words if word in _SWITCHES)])


def _read(file: str) -> bytes:
    return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()


def _entries(log: bytes) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for number, line in driver_lines(log):
        try:
            words, refusal = split_line(line), None
            text = shlex.join(words)
        except ProblemError as error:
            words, refusal = [], Outcome(*diagnose(error))
            text = " ".join(line.split())
        entries.setdefault(text, Entry(text, words, outcome=refusal)).numbers.append(number)
    return list(entries.values())


async def _run_entries(driver: Driver, entries: list[Entry], overrides: Mapping[str, str]) -> None:
    outcomes: dict[Settings, Outcome] = {}  # different spellings of one line run once
    warned: set[str] = set()

    def warn(message: str) -> None:
        if message not in warned:
            warned.add(message)
            notice(f"line {entry.numbers[0]}: {message}")

    with progress_bar("Driver lines", len(entries)) as advance:
        for entry in entries:
            try:
                if entry.outcome is None:
                    settings = _settings(entry.words, overrides)
                    if settings not in outcomes:
                        tag = f"line{entry.numbers[0]}" * (len(entries) > 1)
                        outcomes[settings] = await driver.run(Line(settings, warn), tag)
                    entry.outcome = outcomes[settings]
            except EXPECTED_ERRORS as error:
                entry.outcome = Outcome(*diagnose(error))
            if entry.outcome.message:
                notice(f"line {entry.numbers[0]}: {entry.outcome.message}")
            advance()
            await asyncio.sleep(0)  # a dry run awaits nothing else, and Ctrl-C acts at an await


def _settings(words: Sequence[str], overrides: Mapping[str, str]) -> Settings:
    own = {
        name: text for name, text in read_flags(words[1:]).items() if name not in _IGNORED_IN_LOGS
    }
    return make_settings(words[0], own | dict(overrides))


def _report(entries: Sequence[Entry], as_json: bool) -> None:
    done = [(entry, entry.outcome) for entry in entries if entry.outcome]
    if as_json:
        objects = [
            outcome.as_json(entry.command, len(entry.numbers)) | {"line": entry.numbers[0]}
            for entry, outcome in done
        ]
        print(json.dumps(objects, indent=1))
        return
    rows = [
        (str(entry.numbers[0]), str(len(entry.numbers)), *cells)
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
