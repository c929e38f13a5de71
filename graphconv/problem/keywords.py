"""Refuses options that a function does not have."""

import difflib
from collections.abc import Mapping, Set

from graphconv.errors import ProblemError


def check_keywords(function: str, options: Mapping[str, object], known: Set[str]) -> None:
    for name in options:
        if name not in known:
            if name == "activation" and function.startswith("backward"):
                raise ProblemError(
                    f"{function} has no activation; pass the gradient from before it"
                )
            near = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {near[0]!r}?" if near else f"use {', '.join(sorted(known))}"
            raise ProblemError(f"{function} has no option {name!r}; {remedy}")
