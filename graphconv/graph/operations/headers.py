"""Ties a user's program to the headers that it includes. Caches see only source and options."""

import hashlib
import re
import uuid
from dataclasses import replace
from functools import cache
from pathlib import Path

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.user_kernel import UserKernel
from graphconv.scheduler.plan.tasks import Program

_GAP = r"(?:[ \t]|/\*.*?\*/)*"
_INCLUDE = re.compile(
    rf"""(?:\#{_GAP}include|__has_include)(?:_next)?\b{_GAP}\(?{_GAP}(?:["<]([^">\n]+)[">])?"""
)
_PATH_OPTION = re.compile(
    r"""(?<!\S)(-I|-isystem|-iquote|-include|-imacros)\s*("[^"]*"|'[^']*'|\S+)"""
)


def with_header_digests(flow: Dataflow) -> Dataflow:
    """`flow`, with sources that differ whenever the headers that they include do."""
    stamped = cache(_stamped)
    return flow.with_operations(
        replace(op, program=stamped(op.program)) if isinstance(op, UserKernel) else op
        for op in flow.operations
    )


def _stamped(program: Program) -> Program:
    options = _PATH_OPTION.findall(" ".join(program.options))
    forced = [path.strip("\"'") for flag, path in options if flag in ("-include", "-imacros")]
    folders = [Path(path.strip("\"'")) for _, path in options]
    names = forced + _included(program.source)
    if not names:
        return program
    digest = _digest(names, [Path(), *folders]) or uuid.uuid4().hex
    # At the end, so that the compiler's log keeps the user's line numbers.
    return replace(program, body=f"{program.body}\n\n// headers: {digest}\n")


def _included(source: str) -> list[str]:
    """In every branch of a conditional. A name that comes from a macro is empty."""
    return _INCLUDE.findall(re.sub(r"\\\r?\n", "", source))


def _digest(names: list[str], folders: list[Path]) -> str | None:
    """Of every file that a name may mean, as drivers search in their own order.

    None if a header cannot be found or read.
    """
    digest, seen = hashlib.sha256(), set()
    pending = [(name, Path()) for name in names]
    try:
        while pending:
            name, beside = pending.pop()
            found = [path for folder in (beside, *folders) if (path := folder / name).is_file()]
            if not name or not found:
                return None
            for path in found:
                content = path.read_bytes()
                digest.update(hashlib.sha256(content).digest())
                if (place := (path.parent.resolve(), path.name)) not in seen:
                    seen.add(place)
                    nested = _included(content.decode(errors="replace"))
                    pending += ((other, path.parent) for other in nested)
    except (OSError, ValueError):
        return None
    return digest.hexdigest()
