"""Finds the driver lines in a log, however it was saved."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from charset_normalizer import from_bytes

from graphconv.errors import ProblemError
from graphconv.problem.arguments import HELP_FLAGS, PROGRAM, PROMPT, flag_named, split_line
from graphconv.problem.flags import FLAGS

# Commands are ASCII, so the last serves for every other narrow encoding.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|\(B)")
_INVISIBLE = re.compile("[\0\x1a\u200b-\u200f\u2060\ufeff]")
_TYPESET_HYPHEN = re.compile("[\u2010\u2011\u2013\u2014\u2212]")
_TYPESET_SPACE = re.compile("[\xa0\u2007\u202f]")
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
_A_FLAG_FOLLOWS = r"\s++(?:--?[A-Za-z_!@#$%^]|[\\`^]$)"
_SUB_COMMAND = re.compile(
    "conv|CBAInfer|activ|bnorm|ctc|dropout|gemm|groupnorm|layernorm|lrn|pool|reduce|rnn|softmax"
    "|tensorop"
)
# The word that starts a command: after a program's name, or a sub-command before a flag, unless it
# is a flag's value, as in "-m conv -g 2".
_COMMAND = re.compile(
    rf"(?<!\S)--?[A-Za-z][\w-]*+(?:=|\s++)(?:{_SUB_COMMAND.pattern})\b"
    rf"""|(?:{PROGRAM.pattern}|MIOpenDriver(?:\.exe)?["']?\s++(?=\w++{_A_FLAG_FOLLOWS})"""
    rf"|(?:(?<![\w./-])|(?<=\\n))(?=(?:{_SUB_COMMAND.pattern})(?:(?:b?fp|bf|int)\d++)?"
    rf"{_A_FLAG_FOLLOWS}))(?P<word>\w++)"
)
_COMMENT = re.compile(r"[^!-~]*+#")
_SIZE_FLAG = re.compile(r"(-[ncHWk]|--(?:batchsize|in_[hw]|(?:in|out)_channels))[\s=]++\d")
_SIZES_OF_A_COMMAND = 3
_OPERATION = re.compile(rf"(?<![\w-])([A-Za-z]\w*+){_A_FLAG_FOLLOWS}")
_MARKUP = rf"(?:\s*+(?:<[^<>]*+>|[-+*] |[>|{_QUOTES}]))*+"  # tags, quotes, bullets and cells
# As `uniq -c` writes it. `cat -n` puts a tab after its numbers, and `history` two spaces.
_COUNT = re.compile(
    rf"{_MARKUP}\s*?(?:(?=[ \d]{{6}}\d )|(?=\d{{1,9}} \S*?(?:MIOpen|{_SUB_COMMAND.pattern})))"
    r" *+([1-9]\d*+) (?=\S)"
)
_TIME = r"\d++(?:\.\d++(?:[eE][-+]?\d++)?(?:[mun\xb5\u03bc]?s)?|[mun\xb5\u03bc]?s)"
_TIME_COLUMN = re.compile(rf",?{_TIME},?|\d++,\d++|[-:=,]++")
_TIME_UNIT = re.compile(r"[mun\xb5\u03bc]?s,?")
_TIMES_AFTER_COMMAS = re.compile(rf"([^,]++)(?:,(?:{_TIME})?)++")


class LogLine(NamedTuple):
    """A command, or something like one."""

    number: int
    text: str
    """From the sub-command on."""
    repeats: int
    skipped_as: str = ""
    """If it is no convolution to run: the driver's name for the operation, or what else it is."""


def driver_lines(log: bytes) -> Iterator[LogLine]:
    for number, repeats, line in _logical_lines(_clean(_decode(log))):
        starts = _commands(line)
        if _COMMENT.match(line):
            if starts:
                yield LogLine(number, line, repeats, "commented out")
        elif starts:
            for command, skipped_as in _split_commands(line, starts):
                yield LogLine(number, command, repeats, skipped_as)
        elif len(_sizes(line)) >= _SIZES_OF_A_COMMAND:
            named = _OPERATION.search(line)
            yield LogLine(number, line, repeats, named[1] if named else "without a sub-command")
        elif "MIOpenDriver" in line:
            yield LogLine(number, line, repeats, "in prose")


def without_times(words: Sequence[str]) -> list[str]:
    """Drops the columns of times after a command. A bare integer stays: it may be a split value."""
    kept = list(words)
    while len(kept) > 1 and not _needs_value(kept[-2]):
        if _TIME_UNIT.fullmatch(kept[-1]) and _TIME_COLUMN.fullmatch(kept[-2] + kept[-1]):
            if len(kept) > 2 and _needs_value(kept[-3]):
                break
            kept.pop()
        elif not _TIME_COLUMN.fullmatch(kept[-1]):
            break
        kept.pop()
    end = -2 if len(kept) > 2 and _TIME_UNIT.fullmatch(kept[-1]) else -1
    if kept and (columns := _TIMES_AFTER_COMMAS.fullmatch("".join(kept[end:]))):
        kept[end:] = [columns[1]]
    return kept


def _decode(log: bytes) -> str:
    decoded = from_bytes(log, cp_isolation=_ENCODINGS, threshold=float("inf"))[0]
    if decoded.encoding in ("utf_16", "utf_32") and b"conv" in log:  # which would become noise
        raise ProblemError(
            "the log starts as UTF-16 or UTF-32, and goes on in another encoding; "
            "save its two parts as separate files"
        )
    return str(decoded)


def _clean(text: str) -> str:
    text = _TERMINAL_CODES.sub("", _INVISIBLE.sub("", text))
    return _TYPESET_HYPHEN.sub("-", _TYPESET_SPACE.sub(" ", text))


def _commands(line: str) -> list[re.Match[str]]:
    if "MIOpenDriver" not in line and not _SUB_COMMAND.search(line):
        return []
    return [match for match in _COMMAND.finditer(line) if match["word"]]


def _sizes(line: str) -> set[str]:
    return set(_SIZE_FLAG.findall(line))


def _split_commands(line: str, starts: Sequence[re.Match[str]]) -> Iterator[tuple[str, str]]:
    """Each one's text, and what it is skipped as, if it is."""
    quotes: list[str] = []
    tracked = 0
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), None], strict=True):
        _track_quotes(quotes, line, tracked, start.start("word"))
        tracked = start.start("word")
        text = line[tracked:end]
        command = _inside_quotes(text, quotes) if quotes else _without_closing_quote(text)
        if not text.startswith("conv"):
            yield command, start["word"]
        elif _PROSE.match(text):
            yield command, "in prose"
        else:
            yield command, "with --help" * _asks_for_help(command)


def _logical_lines(text: str) -> Iterator[tuple[int, int, str]]:
    """The number, count and text of each line that may hold a command, with its continuations."""
    parts: list[str] = []
    sizes: set[str] = set()
    first = repeats = 0
    continues = after_blank = False
    for number, whole in enumerate(_LINE_BREAK.split(text), 1):
        line = whole.strip()
        if parts and (prompt := PROMPT.match(line)):
            line = line[prompt.end() :]
        if continues and line[:1] in ("", "#"):
            after_blank |= not line
            continue
        if parts and not _is_rest(line, parts[-1], sizes, continues and not after_blank):
            yield first, repeats, " ".join(parts)
            parts = []
        continues = after_blank = False
        if not parts:
            is_named = "MIOpenDriver" in line or "graphconv" in line
            if not (is_named or _commands(line) or len(_sizes(line)) >= _SIZES_OF_A_COMMAND):
                continue
            count = _COUNT.match(whole)
            first, repeats, sizes = number, int(count[1]) if count else 1, set()
            line = whole[count.end() :].strip() if count else line
            if _COMMENT.match(line):
                yield first, repeats, line
                continue
        sizes |= _sizes(line)
        continues = line.endswith(_CONTINUATIONS)
        parts.append(line[:-1] if continues else line)
    if parts:
        yield first, repeats, " ".join(parts)


def _is_rest(line: str, previous: str, sizes: set[str], is_promised: bool) -> bool:
    """Whether `line` is more of the command: promised by a backslash, or wrapped by an editor."""
    word, rest = [*line.split(maxsplit=1), "", ""][:2]
    last = "".join(previous.rsplit(maxsplit=1)[-1:])
    is_due = _needs_value(last) or bool(PROGRAM.search(f"{last} {word}"))
    if any(start.start("word") or not is_due for start in _commands(line)):
        return False
    if is_promised:
        return True
    if _starts_with_flag(line):
        return len(sizes & _sizes(line)) < _SIZES_OF_A_COMMAND
    # A number that is not due was split in two. Joined, it gets the line refused, not cut short.
    if _starts_with_flag(rest):
        return is_due or word.isdigit()
    return is_due and word.isdigit() and not rest


def _needs_value(word: str) -> bool:
    flag = flag_named(word)
    return flag is not None and flag.parse is not None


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
