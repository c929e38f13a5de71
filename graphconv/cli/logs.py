"""Finds the driver lines in a log, however it was saved."""

import codecs
import re
from collections.abc import Iterator

from graphconv.problem.arguments import PROGRAM

# UTF-32's little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|\(B)")
_INVISIBLE = re.compile("[\0\x1a\u200b-\u200f\u2060\ufeff]")
_TYPESET_HYPHEN = re.compile("[\u2010\u2011\u2013\u2212]")
_LINE_BREAK = re.compile(r"\r{0,2}\n|\r")
_CONTINUATIONS = ("\\", " `", " ^")  # sh, PowerShell, cmd


def driver_lines(log: bytes) -> Iterator[tuple[int, str]]:
    """Each command's line number, and its text from the sub-command on."""
    for number, line in _logical_lines(_clean(_decode(log))):
        programs = list(PROGRAM.finditer(line))
        ends = [program.start() for program in programs[1:]] + [len(line)] * bool(programs)
        for program, end in zip(programs, ends, strict=True):
            yield number, _without_closing_quote(line[program.end() : end])


def _decode(log: bytes) -> str:
    for mark, encoding in _WIDE_ENCODINGS.items():
        # A narrow command here was appended by another tool, and would decode to noise.
        if log.startswith(mark) and b" conv" not in log:
            return log.decode(encoding, errors="replace")
    # Commands are ASCII, so UTF-16 with no mark, or in part of a file, only adds NULs to them.
    log = log.replace(codecs.BOM_UTF16_LE, b"").replace(codecs.BOM_UTF16_BE, b"")
    return b"".join(map(_as_utf8, log.splitlines(keepends=True))).decode()


def _as_utf8(line: bytes) -> bytes:
    try:
        line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace").encode()
    return line


def _clean(text: str) -> str:
    return _TYPESET_HYPHEN.sub("-", _TERMINAL_CODES.sub("", _INVISIBLE.sub("", text)))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that name the program, each joined with its continuations."""
    parts: list[str] = []
    first = 0
    for number, line in enumerate(_LINE_BREAK.split(text), 1):
        line = line.strip()
        if line.startswith("#"):
            continue
        if "MIOpenDriver" in line or "graphconv" in line:
            if not parts or PROGRAM.search(line):
                yield first, " ".join(parts)
                first, parts = number, []
        elif not parts:
            continue
        continues = line.endswith(_CONTINUATIONS)
        parts.append(line[:-1] if continues else line)
        if not continues:
            yield first, " ".join(parts)
            parts = []
    yield first, " ".join(parts)


def _without_closing_quote(command: str) -> str:
    """Commands also come inside JSON strings, shell strings and Markdown's backticks."""
    for quote in "\"'`":
        if command.count(quote) % 2:
            inside = command.partition(quote)[0]
            if not inside[-1:].isspace():
                command = inside
    return command
