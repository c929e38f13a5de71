"""The flags of a driver line: one table for `Problem.from_command` and the command line."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from graphconv.kernels.common.expression import ACTIVATIONS
from graphconv.problem.options import LAYOUTS, OPT_INS, Activation, OptIn

Parser = Callable[[str], Any]
"""Turns a flag's text into its value, or raises ValueError with what the text should be."""

_BYTE_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def _integer(least: int | None = None, most: int | None = None) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]+", text):
            raise ValueError("a whole number")
        if len(text) > 20:
            raise ValueError("at most 20 characters long")
        value = int(text)
        if (least is not None and value < least) or (most is not None and value > most):
            raise ValueError(f"at least {least}" if most is None else f"from {least} to {most}")
        return value

    return parse


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def _one_of(*choices: str) -> Parser:
    by_lower_case = {choice.lower(): choice for choice in choices}

    def parse(text: str) -> str:
        if text.lower() not in by_lower_case:
            raise ValueError(f"one of {', '.join(choices)}")
        return by_lower_case[text.lower()]

    return parse


def _no_cast(text: str) -> int:
    if text != "-1":
        raise ValueError("-1 (cast types are not supported)")
    return -1


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19})(\.[0-9]{1,9})? ?([a-z]*)", text.lower())
    unit = match and _BYTE_UNITS.get("" if match[3] == "b" else match[3])
    if not match or not unit:
        raise ValueError("a size such as 0, 4096, 64MiB or 1.5GB")
    return int(match[1]) * unit + int(float(match[2] or 0) * unit)


def _opt_ins(text: str) -> tuple[str, ...]:
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    if not names <= set(OPT_INS):
        raise ValueError(f"none, or any of {','.join(OPT_INS)}")
    return tuple(sorted(names))


def _layout(text: str) -> str:
    if text.upper() in LAYOUTS:
        return text.upper()
    expected = f"one of {', '.join(LAYOUTS)}"
    if re.fullmatch(r"CHWN\w*|NCHW_?(?:VECT_?)?C\d*", text.upper()):
        expected += " (MIOpen's CHWN and vectorised layouts are not supported)"
    raise ValueError(expected)


_ANY, _COUNT, _POSITIVE = _integer(), _integer(0), _integer(1)


@dataclass(frozen=True)
class Flag:
    name: str
    short: str | None
    default: Any
    parse: Parser | None
    """None for a switch, which takes no value."""
    help: str
    is_path: bool

    @property
    def long(self) -> str:
        """MIOpen's flags all have a letter, and underscores. Ours have neither."""
        return "--" + (self.name if self.short else self.name.replace("_", "-"))

    @property
    def label(self) -> str:
        return f"{self.short}/{self.long}" if self.short else self.long


def _flag(short: str | None, default: Any, parse: Parser | None, help: str) -> Any:
    row = {"short": short, "parse": parse, "help": help, "is_path": False}
    return field(default=default, metadata=row)


def _path(short: str | None, help: str) -> Any:
    return field(default="", metadata={"short": short, "parse": str, "help": help, "is_path": True})


@dataclass(frozen=True)
class Settings:
    """What a driver line says, by the flags' long names."""

    batchsize: int = _flag("-n", 100, _COUNT, "Images in the batch")
    in_channels: int = _flag("-c", 3, _POSITIVE, "Channels of x")
    out_channels: int = _flag("-k", 32, _POSITIVE, "Channels of y")
    spatial_dim: int = _flag("-_", 2, _integer(2, 3), "2 or 3; 2 ignores every depth flag")
    in_d: int = _flag("-!", 32, _COUNT, "Depth of x")
    in_h: int = _flag("-H", 32, _COUNT, "Height of x")
    in_w: int = _flag("-W", 32, _COUNT, "Width of x")
    fil_d: int = _flag("-@", 3, _POSITIVE, "Depth of the filter")
    fil_h: int = _flag("-y", 3, _POSITIVE, "Height of the filter")
    fil_w: int = _flag("-x", 3, _POSITIVE, "Width of the filter")
    conv_stride_d: int = _flag("-#", 1, _POSITIVE, "Stride in depth")
    conv_stride_h: int = _flag("-u", 1, _POSITIVE, "Stride in height")
    conv_stride_w: int = _flag("-v", 1, _POSITIVE, "Stride in width")
    pad_d: int = _flag("-$", 0, _COUNT, "Padding in depth")
    pad_h: int = _flag("-p", 0, _COUNT, "Padding in height")
    pad_w: int = _flag("-q", 0, _COUNT, "Padding in width")
    dilation_d: int = _flag("-^", 1, _POSITIVE, "Dilation in depth")
    dilation_h: int = _flag("-l", 1, _POSITIVE, "Dilation in height")
    dilation_w: int = _flag("-j", 1, _POSITIVE, "Dilation in width")
    trans_output_pad_d: int = _flag("-%", 0, _COUNT, "Output padding in depth, for -m trans")
    trans_output_pad_h: int = _flag("-Y", 0, _COUNT, "Output padding in height, for -m trans")
    trans_output_pad_w: int = _flag("-X", 0, _COUNT, "Output padding in width, for -m trans")
    group_count: int = _flag("-g", 1, _ANY, "Groups; anything below 1 means 1")
    mode: str = _flag("-m", "conv", _one_of("conv", "trans"), "conv, or trans for transposed")
    pad_mode: str = _flag(
        "-z", "default", _one_of("default", "same", "valid"), "default, same or valid"
    )
    pad_val: float = _flag("-r", 0, _number, "No effect: padding is always zero")
    forw: int = _flag("-F", 0, _integer(0, 7), "Sum of 1 forward, 2 data, 4 weights; 0 is all")
    bias: int = _flag("-b", 0, _ANY, "1 adds a bias, and computes its gradient")
    in_layout: str = _flag("-I", "NCHW", _layout, "Layout of x: NCHW, NHWC, NCDHW or NDHWC")
    fil_layout: str = _flag("-f", "NCHW", _layout, "Layout of w")
    out_layout: str = _flag("-O", "NCHW", _layout, "Layout of y")
    tensor_vect: int = _flag("-Z", 0, _integer(0, 1), "No effect: int8 is always packed in fours")
    vector_length: int = _flag("-L", 1, _POSITIVE, "No effect")
    iter: int = _flag("-i", 10, _POSITIVE, "Runs; the first of several is not averaged")
    time: int = _flag("-t", 0, _ANY, "1 prints kernel time")
    wall: int = _flag("-w", 0, _integer(0, 2), "1 prints wall time too; 2 warms up first")
    solution: str = _flag("-S", "-1", str, "-1 finds, 0 estimates; or a solver's name or number")
    search: int = _flag("-s", 0, _ANY, "1 tunes while finding")
    math_type: int = _flag("-M", -1, _ANY, "0 allows TF32")
    verify: int = _flag("-V", 1, _ANY, "1 compares results with a float64 reference")
    verification_cache: str = _path("-C", "Folder that keeps reference results")
    in_data: str = _path("-d", "File with x, raw or .npy")
    weights: str = _path("-e", "File with w, raw or .npy")
    in_bias: str = _path("-a", "File with the bias, raw or .npy")
    dout_data: str = _path("-D", "File with dy, raw or .npy")
    dump_output: int = _flag("-o", 0, _ANY, "1 writes every tensor to dump_*.bin")
    printconv: int = _flag("-P", 1, _ANY, "1 prints the tensors' sizes")
    init_output_nan: int = _flag("-N", 0, _ANY, "No effect: outputs always start as NaN")
    gpualloc: int = _flag("-G", 0, _ANY, "No effect")
    gpubuffer_check: int = _flag("-~", 0, _ANY, "No effect; see GRAPHCONV_CHECK")
    tuning_policy: int = _flag("-&", 0, _ANY, "No effect; see -s")
    use_hip_graph: int = _flag("-J", 0, _ANY, "No effect")
    in_cast_type: int = _flag("-U", -1, _no_cast, "Must be -1")
    out_cast_type: int = _flag("-T", -1, _no_cast, "Must be -1")
    wei_cast_type: int = _flag("-R", -1, _no_cast, "Must be -1")

    dtype: str = _flag(
        None,
        "",
        _one_of("float16", "bfloat16", "float32", "float64", "int8"),
        "Element type in place of the sub-command's, such as float64",
    )
    rank: int = _flag(None, 0, _integer(1, 3), "Spatial axes in place of -_; 1 keeps the width")
    pad_after_d: int | None = _flag(None, None, _COUNT, "Padding after the depth, if not -$")
    pad_after_h: int | None = _flag(None, None, _COUNT, "Padding after the height, if not -p")
    pad_after_w: int | None = _flag(None, None, _COUNT, "Padding after the width, if not -q")
    activation: Activation | Literal["none"] = _flag(  # noqa: RUF009
        None, "none", _one_of("none", *ACTIVATIONS), "such as relu or gelu, applied in forward"
    )
    allow: tuple[OptIn, ...] | None = _flag(
        None, None, _opt_ins, "none, or any of winograd,tf32,atomics; replaces winograd and -M"
    )
    device: str = _flag(None, "", str, "gpu, cpu, an index or part of a name")
    workspace_limit: int | None = _flag(None, None, _byte_count, "Bytes of temporaries, as 64MiB")
    dump_graph: str = _path(None, "Write each graph: .json, .dot, .txt, .svg or .html")
    trace: str = _path(None, "Write the timeline: .json (Chrome trace), .txt or .html")
    explain: bool = _flag(None, False, None, "Rank the solvers, with reasons for those left out")
    dry_run: bool = _flag(None, False, None, "Parse and plan; compile and run nothing")
    json: bool = _flag(None, False, None, "Print the results as JSON")


FLAGS = {row.name: Flag(row.name, default=row.default, **row.metadata) for row in fields(Settings)}
