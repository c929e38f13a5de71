"""From the text of a driver line to its `Settings`."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from graphconv.errors import ProblemError
from graphconv.problem.flags import FLAGS, Flag, Settings

Warn: TypeAlias = Callable[[str], None]

SUB_COMMANDS = {
    "conv": "float32",
    "convfp32": "float32",
    "convfp16": "float16",
    "convbfp16": "bfloat16",
    "convint8": "int8",
}
AXES = "dhw"
HELP_FLAGS = {"-h", "-?", "--help"}
MAX_LINE_LENGTH = 2**16
"""A line with every flag has about 1,000 characters. shlex is quadratic in a word's length."""

# "graphconv converts ..." is prose; "convfp8" and "convv -n 1" are commands, to be refused.
PROGRAM = re.compile(
    r"""(?:MIOpenDriver|graphconv)(?:\.exe)?["']?\s+"""
    r"(?=conv(?:b?fp\d|bf\d|int\d|\b)|conv\w{1,20}\s+-)"
)
# A shell's prompt for a continued line, or an e-mail's quoting. "> out.txt" is a redirection.
PROMPT = re.compile(r"(?:>[>\s]*+|More\?\s*+)(?=-|\\|\d+$|\S++\s++-|$)")
_CONTINUATION = re.compile(rf"\\\r?\n(?:\s*+{PROMPT.pattern})?")
# Quoted text, the flags -# and -&, and the <3-2> of a MIOpen solver's name only look like syntax.
_SHELL_SYNTAX = re.compile(
    r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)-&|\w<[0-9,-]+>"""
    r"|(?P<end>[|;&<>)]|(?<!\S)(?:#|[12]>))"
)
_BY_SPELLING = {
    spelling: flag
    for flag in FLAGS.values()
    for spelling in (flag.short, f"--{flag.name}", f"--{flag.name.replace('_', '-')}")
    if spelling
}


def flag_named(spelling: str) -> Flag | None:
    return _BY_SPELLING.get(spelling)


def split_line(line: str) -> list[str]:
    """The words from the sub-command on, up to any comment, pipe or redirection."""
    line = _CONTINUATION.sub(" ", line)
    if program := PROGRAM.search(line):
        line = line[program.end() :]
    if len(line) > MAX_LINE_LENGTH:
        raise ProblemError(
            f"the driver line has {len(line)} characters, above the limit of {MAX_LINE_LENGTH}"
        )
    line = next((line[: at.start()] for at in _SHELL_SYNTAX.finditer(line) if at["end"]), line)
    try:
        return list(_shell_words(line)) if re.search(r"""["'\\]""", line) else line.split()
    except ValueError as error:
        raise ProblemError(f"cannot split the driver line into words: {error}") from None


def _shell_words(line: str) -> Iterable[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # -# is a flag
    return lexer


def read_flags(words: Sequence[str]) -> dict[str, str]:
    """Each flag's text by its name. The last repeat wins."""
    texts = {}
    remaining = iter(words)
    for word in remaining:
        spelling, equals, text = word.partition("=") if word.startswith("--") else (word, "", "")
        flag = _BY_SPELLING.get(spelling)
        if flag is None:
            raise ProblemError(_unknown_flag(spelling))
        if flag.parse is None and equals:
            raise ProblemError(f"{flag.label} takes no value")
        if flag.parse is not None and not equals:
            following = next(remaining, None)
            if following is None or following in _BY_SPELLING:
                raise ProblemError(f"{flag.label} needs a value")
            text = following
        texts[flag.name] = text
    return texts


def parse_values(texts: Mapping[str, str]) -> dict[str, Any]:
    return {name: _value(FLAGS[name], text) for name, text in texts.items()}


def make_settings(sub_command: str, texts: Mapping[str, str], warn: Warn | None = None) -> Settings:
    """Settings with `dtype` and `rank` filled in."""
    if sub_command not in SUB_COMMANDS:
        raise ProblemError(
            f"unknown sub-command {quoted(sub_command)}; use one of {', '.join(SUB_COMMANDS)}"
        )
    counts = parse_values({name: texts[name] for name in ("rank", "spatial_dim") if name in texts})
    rank = counts.get("rank", counts.get("spatial_dim", Settings.spatial_dim))
    # Real 2D lines hold anything in their depth flags, a stride of 0 most often.
    unused = tuple(f"_{axis}" for axis in AXES[:-rank])
    values = parse_values({name: text for name, text in texts.items() if not name.endswith(unused)})
    if warn and (ignored := [name for name in texts if _implies_axis(name, texts[name], unused)]):
        flags = ", ".join(f"{FLAGS[name].long} {texts[name][:20].upper()}" for name in ignored)
        remedy = "; add --spatial_dim 3 for 3D" * ("rank" not in texts)
        warn(f"this runs as {rank}D, in spite of {flags}{remedy}")
    return Settings(**{"dtype": SUB_COMMANDS[sub_command], **values, "rank": rank})


def _implies_axis(name: str, text: str, unused: tuple[str, ...]) -> bool:
    """Whether a flag speaks of an axis that the line does not have."""
    if name.endswith("_layout"):
        return "_d" in unused and "D" in text.upper()
    is_size = name.startswith(("in_", "fil_")) and name.endswith(unused)
    return is_size and text.isascii() and text.isdigit() and text.lstrip("0") not in ("", "1")


def parse_words(words: Sequence[str], warn: Warn | None = None) -> Settings:
    if not words:
        raise ProblemError("the driver line is empty; it should read like 'conv -n 16 -c 64 ...'")
    return make_settings(words[0], read_flags(words[1:]), warn)


def quoted(text: str) -> str:
    """Untrusted text for a message: on one line, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _value(flag: Flag, text: str) -> Any:
    if flag.parse is None:
        return True
    try:
        return flag.parse(text)
    except ValueError as error:
        raise ProblemError(f"{flag.label} must be {error}, not {quoted(text)}") from None


def _unknown_flag(word: str) -> str:
    if not re.match(r"--?[^\d.>-]", word):
        return f"expected a flag, not {quoted(word)}; put # before a note or a further column"
    if word[:2] in _BY_SPELLING and word[2:].lstrip("=").isdigit():
        return f"unknown flag {quoted(word)}; did you mean {word[:2]} {word[2:30].lstrip('=')}?"
    name = word.lstrip("-")[:60]
    nearest = _BY_SPELLING.get(f"-{name}") or _BY_SPELLING.get(f"-{name.swapcase()}")
    if nearest is None:
        if not (near := difflib.get_close_matches(name.lower(), FLAGS, n=1, cutoff=0.5)):
            return f"unknown flag {quoted(word)}; 'graphconv conv --help' lists the flags"
        nearest = FLAGS[near[0]]
    return f"unknown flag {quoted(word)}; did you mean {nearest.label}?"
