"""Between problems and MIOpenDriver's command lines."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from graphconv.errors import ProblemError
from graphconv.problem.arguments import AXES, SUB_COMMANDS, parse_words, split_line
from graphconv.problem.flags import FLAGS, Settings
from graphconv.problem.options import LAYOUTS, channels_first, in_layout
from graphconv.problem.problem import Problem

DIRECTION_BITS = {"forward": 1, "backward_data": 2, "backward_weights": 4}
_LAYOUT_FLAGS = ("in_layout", "fil_layout", "out_layout")


def parse_command(line: str) -> list[Problem]:
    """One problem per direction that the line runs."""
    if not isinstance(line, str):
        raise ProblemError(f"a driver line is a str, not {type(line).__name__}")
    return problems_of(parse_words(split_line(line), partial(warnings.warn, stacklevel=5)))


def requested_directions(settings: Settings) -> list[str]:
    return [
        name for name, bit in DIRECTION_BITS.items() if not settings.forw or settings.forw & bit
    ]


def problems_of(settings: Settings) -> list[Problem]:
    """One problem per requested direction. int8 has only forward."""
    directions = requested_directions(settings)
    if settings.dtype == "int8":
        directions = [direction for direction in directions if direction == "forward"]
    return [problem_of(settings, direction) for direction in directions]


def problem_of(settings: Settings, direction: str) -> Problem:
    groups = max(settings.group_count, 1)
    for name in ("in_channels", "out_channels"):
        if getattr(settings, name) % groups:
            raise ProblemError(
                f"{FLAGS['group_count'].label} {groups} does not divide "
                f"{FLAGS[name].label} {getattr(settings, name)}"
            )
    transposed = settings.mode == "trans"
    c, k = settings.in_channels, settings.out_channels
    filters, channels = (c, k // groups) if transposed else (k, c // groups)
    x_layout, w_layout, y_layout = (LAYOUTS[getattr(settings, name)] for name in _LAYOUT_FLAGS)
    is_forward = direction == "forward"
    return Problem(
        direction,
        in_layout((settings.batchsize, c, *_per_axis(settings, "in")), x_layout),
        in_layout((filters, channels, *_per_axis(settings, "fil")), w_layout),
        dtype=settings.dtype,
        stride=_per_axis(settings, "conv_stride"),
        dilation=_per_axis(settings, "dilation"),
        padding=_padding(settings),
        groups=groups,
        transposed=transposed,
        output_padding=_per_axis(settings, "trans_output_pad") if transposed else 0,
        layout=(x_layout, w_layout, y_layout),
        bias=is_forward and bool(settings.bias),
        activation=settings.activation if is_forward and settings.activation != "none" else None,
    )


def format_command(problem: Problem) -> str:
    """A line that MIOpenDriver takes too, unless the problem needs one of our own flags."""
    x_layout, w_layout, y_layout = problem.layout
    batch, c, *sizes = channels_first(problem.input_shape, x_layout)
    axes = AXES[-problem.rank :]

    def per_axis(prefix: str, values: Sequence[Any]) -> dict[str, Any]:
        return {f"{prefix}_{axis}": value for axis, value in zip(axes, values, strict=True)}

    always = {
        "batchsize": batch,
        "in_channels": c,
        **per_axis("in", sizes),
        "out_channels": channels_first(problem.output_shape, y_layout)[1],
        **per_axis("fil", channels_first(problem.weight_shape, w_layout)[2:]),
        **per_axis("pad", [before for before, _ in problem.padding]),
        **per_axis("conv_stride", problem.stride),
    }
    sub_command = next(
        (sub for sub, name in SUB_COMMANDS.items() if name == problem.dtype.name), ""
    )
    channels_last = "NDHWC" if problem.rank == 3 else "NHWC"
    unless_default = {
        **per_axis("dilation", problem.dilation),
        "spatial_dim": max(problem.rank, 2),
        "group_count": problem.groups,
        "mode": "trans" if problem.transposed else "conv",
        **per_axis("trans_output_pad", problem.output_padding),
        **{
            name: channels_last
            for name, layout in zip(_LAYOUT_FLAGS, problem.layout, strict=True)
            if layout == "NHWC"
        },
        "bias": int(problem.bias),
        "forw": DIRECTION_BITS[problem.direction],
        "dtype": "" if sub_command else problem.dtype.name,
        "rank": 1 if problem.rank == 1 else 0,
        **per_axis("pad_after", [None if a == b else b for a, b in problem.padding]),
        "activation": problem.activation or "none",
    }
    values = always | {
        name: value for name, value in unless_default.items() if value != FLAGS[name].default
    }
    flags = (f"{_spelling(name)} {value}" for name, value in values.items())
    return " ".join(["graphconv", sub_command or "conv", *flags])


def _spelling(name: str) -> str:
    """Flags such as -! and -$ would need quoting in a shell."""
    flag = FLAGS[name]
    return flag.short if flag.short and flag.short[1].isalpha() else flag.long


def _per_axis(settings: Settings, prefix: str) -> tuple[Any, ...]:
    return tuple(getattr(settings, f"{prefix}_{axis}") for axis in AXES[-settings.rank :])


def _padding(settings: Settings) -> tuple[tuple[int, int], ...]:
    taps = _per_axis(settings, "fil")
    is_dense = {1} in (set(taps), set(_per_axis(settings, "dilation")))
    if settings.pad_mode == "default" or settings.mode == "trans" or not is_dense:
        sides = zip(_per_axis(settings, "pad"), _per_axis(settings, "pad_after"), strict=True)
        return tuple((before, before if after is None else after) for before, after in sides)
    if settings.pad_mode == "valid":
        return ((0, 0),) * settings.rank
    # MIOpen's "same" drops the odd cell, so it is not the library's "same".
    axes = zip(taps, _per_axis(settings, "in"), _per_axis(settings, "conv_stride"), strict=True)
    halves = (max(count - (size % stride or stride), 0) // 2 for count, size, stride in axes)
    return tuple((half, half) for half in halves)
