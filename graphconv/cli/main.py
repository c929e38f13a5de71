"""The entry point: picks the sub-command, and turns each failure into one line and a status."""

import asyncio
import difflib
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from graphconv.cli import help as help_texts
from graphconv.cli.batch import run_batch
from graphconv.cli.cache import run_cache
from graphconv.cli.conv import run_conv
from graphconv.cli.devices import list_devices
from graphconv.cli.run import run_model
from graphconv.cli.status import EXPECTED_ERRORS, Status, diagnose
from graphconv.cli.terminal import notice
from graphconv.errors import ProblemError
from graphconv.problem.arguments import HELP_FLAGS, SUB_COMMANDS, quoted

_HELP = {
    "batch": help_texts.BATCH,
    "run": help_texts.RUN,
    "devices": help_texts.DEVICES,
    "selftest": help_texts.SELFTEST,
    "cache": help_texts.CACHE,
}
# As a shell reports a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names and logs are echoed
    try:
        status = _dispatch(sys.argv[1:] if words is None else words)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        notice("interrupted")
        return _INTERRUPTED
    except EXPECTED_ERRORS as error:
        status, message = diagnose(error)
        notice(f"error: {message}")
    return int(status)


def _dispatch(words: Sequence[str]) -> Status:
    # A script saved with CRLF leaves a carriage return on its last word.
    words = [word.removesuffix("\r") for word in words if word != "\r"]
    if not words:
        print(help_texts.OVERVIEW, file=sys.stderr)
        return Status.BAD_ARGUMENTS
    command, *rest = words
    if command in HELP_FLAGS:
        print(help_texts.OVERVIEW)
    elif command == "--version":
        print(f"graphconv {_version()}")
    elif command not in SUB_COMMANDS and command not in _HELP:
        commands = [*SUB_COMMANDS, *_HELP]
        near = difflib.get_close_matches(command[:60], commands, n=1)
        advice = f"did you mean {near[0]}?" if near else f"use one of {', '.join(commands)}"
        raise ProblemError(f"unknown command {quoted(command)}; {advice}")
    elif HELP_FLAGS.intersection(rest):
        print(_HELP.get(command) or help_texts.conv_help())
    elif command == "devices":
        return list_devices(rest)
    elif command == "selftest":
        from graphconv.cli.selftest.command import run_selftest  # which loads every kernel family

        return run_selftest(rest, _version())
    elif command == "cache":
        return run_cache(rest)
    elif command == "run":
        return asyncio.run(run_model(rest))
    else:
        return asyncio.run(run_batch(rest) if command == "batch" else run_conv(words))
    return Status.PASSED


def _version() -> str:
    try:
        return metadata.version("graphconv")
    except metadata.PackageNotFoundError:
        return "(not installed; run from its source folder)"
