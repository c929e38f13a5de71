"""Turns .cl files and compile-time parameters into programs."""

import re
from functools import cache
from importlib.resources import files

from graphconv.scheduler.plan.tasks import Program

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def source_text(path: str) -> str:
    """The file at `path` below this package, with each included file pasted in once.

    Drivers differ on include paths, and a dumped source should stand alone.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files("graphconv.kernels").joinpath(name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(path)


def program(path: str, **defines: int | str) -> Program:
    """The program of one .cl file, with a `#define` for each keyword."""
    texts = {k: v if isinstance(v, str) else str(int(v)) for k, v in defines.items()}
    return Program(source_text(path), tuple(sorted(texts.items())))
