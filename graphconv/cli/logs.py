"""Finds the driver lines in a log, however it was saved."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress

from graphconv.errors import ProblemError
from graphconv.problem.arguments import HELP_FLAGS, PROGRAM, PROMPT, flag_named, split_line
from graphconv.problem.flags import FLAGS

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
# "-n 2 ..." and "-m trans -g 2", but not "-n is the batch size".
_FLAG_AND_VALUE = re.compile(r"(-[^\s=]++)(?:=|\s*+$|\s++(?:[-\d]|\S++\s*+(?:$|[-\\`^|;&>#])))")
# A sub-command before punctuation or a word. "conv n 2" lacks a hyphen, and is to be refused.
_PROSE = re.compile(r"""\w++(?:[^\s|;&<>]|\s++(?:[()"'`]|-+\s|[^\W\d_]++(?!\s++[-\d])))""")
_QUOTES = "\"'`"
_QUOTE_OR_ESCAPE = re.compile(rf"\\.|[{_QUOTES}]")
_FILE_FLAGS = "|".join(f"{f.short or f.long}|{f.long}" for f in FLAGS.values() if f.is_path)
_IN_A_STRING = re.compile(
    rf"(?:{_FILE_FLAGS})[ =]\S*?(?=\\?[{_QUOTES}]|\s|$)"  # C:\new holds no newline
    rf"|(?P<newline>(?:\\\\)?\\[rn](?:\\[rnt]|\s)*+)|{_QUOTE_OR_ESCAPE.pattern}"
)


def driver_lines(log: bytes) -> Iterator[tuple[int, str]]:
    """Each command's line number, and its text from the sub-command on."""
    for number, line in _logical_lines(_clean(_decode(log))):
        programs = list(PROGRAM.finditer(line))
        ends = [program.start() for program in programs[1:]] + [len(line)] * bool(programs)
        quotes: list[str] = []
        tracked = 0
        for program, end in zip(programs, ends, strict=True):
            _track_quotes(quotes, line, tracked, program.end())
            tracked = program.end()
            text = line[tracked:end]
            command = _inside_quotes(text, quotes) if quotes else _without_closing_quote(text)
            if not _PROSE.match(text) and not _asks_for_help(command):
                yield number, command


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
    """The lines that name the program, each joined with its continuations and wrapped rest."""
    parts: list[str] = []
    first = 0
    continues = after_blank = False
    for number, line in enumerate(_LINE_BREAK.split(text), 1):
        line = line.strip()
        if parts and (prompt := PROMPT.match(line)):
            line = line[prompt.end() :]
        if continues and line[:1] in ("", "#"):
            after_blank |= not line
            continue
        is_promised = continues and not after_blank
        if parts and (PROGRAM.search(line) or not (is_promised or _is_rest(line, parts[-1]))):
            yield first, " ".join(parts)
            parts = []
        continues = after_blank = False
        if not parts:
            if line.startswith("#") or not ("MIOpenDriver" in line or "graphconv" in line):
                continue
            first = number
        continues = line.endswith(_CONTINUATIONS)
        parts.append(line[:-1] if continues else line)
    yield first, " ".join(parts)


def _is_rest(line: str, previous: str) -> bool:
    """Whether `line` reads as more of the command, which a terminal or an editor wrapped."""
    if _starts_with_flag(line):
        return True
    word, rest = [*line.split(maxsplit=1), "", ""][:2]
    last = "".join(previous.rsplit(maxsplit=1)[-1:])
    flag = flag_named(last)
    is_due = bool((flag and flag.parse) or PROGRAM.search(f"{last} {word}"))
    # A number that is not due was split in two. Joined, it gets the line refused, not cut short.
    if _starts_with_flag(rest):
        return is_due or word.isdigit()
    return is_due and word.isdigit() and not rest


def _starts_with_flag(text: str, start: int = 0) -> bool:
    match = _FLAG_AND_VALUE.match(text, start)
    return match is not None and flag_named(match[1]) is not None


def _track_quotes(quotes: list[str], line: str, start: int, end: int) -> None:
    """Update `quotes`, the open ones from the outside in, for `line[start:end]`."""
    for token in _QUOTE_OR_ESCAPE.finditer(line, start, end):
        before = line[token.start() - 1 : token.start()]
        if token[0] in quotes:
            del quotes[quotes.index(token[0]) :]
        elif token[0][-1] in _QUOTES and not before.isalnum():  # not an apostrophe
            quotes.append(token[0])


def _inside_quotes(text: str, quotes: list[str]) -> str:
    """Commands also come inside JSON strings, shell strings and Markdown's backticks."""
    parts, start = [], 0
    for token in _IN_A_STRING.finditer(text):
        if token["newline"] and _starts_with_flag(text, token.end()):
            parts.append(text[start : token.start()])
            start = token.end()
        elif token["newline"] or token[0] in quotes:
            return " ".join([*parts, text[start : token.start()]])
    return " ".join([*parts, text[start:]])


def _without_closing_quote(command: str) -> str:
    """For a string that opened on an earlier line."""
    for quote in _QUOTES:
        if command.count(quote) % 2:
            inside = command.partition(quote)[0]
            if not inside[-1:].isspace():
                command = inside
    return command


def _asks_for_help(command: str) -> bool:
    if any(flag in command for flag in HELP_FLAGS):
        with suppress(ProblemError):
            return not HELP_FLAGS.isdisjoint(split_line(command))  # and not "| sort -h"
    return False
