"""A function's `**options`: shows them in its help, and refuses those that it does not have."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any, Protocol, TypeVar, get_args

from graphconv.errors import ProblemError

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, tuple[object, str]] = {
    "stride": (1, "An integer, or one for each spatial axis"),
    "padding": (0, 'An integer; an integer or (before, after) for each axis; "valid" or "same"'),
    "dilation": (1, "An integer, or one for each spatial axis"),
    "groups": (1, "A divisor of both channel counts"),
    "transposed": (False, "True for a transposed convolution, with w as (C, K/groups, ...)"),
    "output_padding": (0, "Added to the size of a transposed output"),
    "layout": ("NCHW", '"NCHW" or "NHWC", or three of them: for x, w and y'),
    "allow": ((), 'Any of "winograd", "tf32" and "atomics", which trade exactness for speed'),
    "solver": (None, "A solver's name or a Solution, to run just that"),
    "workspace_limit": (None, "The most bytes of temporaries"),
    "out": (None, "The array to fill and return; for `backward`, a tuple of three"),
    "runtime": (None, "The Runtime to run on"),
    "name": (None, "Labels the operation in errors, dumps and profiles"),
}
"""Each one's default and meaning, in the order that `help` shows them."""


class _Decorator(Protocol):
    def __call__(self, function: Function, /) -> Function: ...


def lists_options(**own: tuple[object, str]) -> _Decorator:
    """Spell out `**options: Unpack[...]` for `help` and for completion, which cannot read it.

    `own` has the default and meaning of options that are not the usual ones.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, options = signature.parameters.values()
        types, known = get_args(options.annotation)[0].__annotations__, _OPTIONS | own
        lines = [inspect.getdoc(function) or "", ""]
        for name in sorted(types, key=list(known).index):
            default, meaning = known[name]
            parameters.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=default))
            lines.append(f"{name:<18}{meaning}")
        # Spelled out, the types would fill a screen.
        bare = [parameter.replace(annotation=signature.empty) for parameter in parameters]
        vars(function)["__signature__"] = inspect.Signature(bare)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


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
