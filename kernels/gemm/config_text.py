"""The text form of configurations: `name=value` pairs between commas."""

import re
from dataclasses import MISSING, fields

from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.backends import BACKENDS

_PAIR = re.compile(r"\s*([a-z][a-z0-9_]*)\s*=\s*([0-9]{1,10})\s*")


def format_pairs(values: dict[str, int]) -> list[str]:
    return [f"{name}={int(value)}" for name, value in values.items()]


def parse_pairs(pairs: list[str]) -> dict[str, int]:
    """Raises ValueError, with the reason."""
    values: dict[str, int] = {}
    for pair in pairs:
        match = _PAIR.fullmatch(pair)
        if not match:
            raise ValueError(f"{pair[:40]!r} is not of the form name=integer")
        if match[1] in values:
            raise ValueError(f"{match[1]} is given twice")
        values[match[1]] = int(match[2])
    return values


def format_config(config: GemmConfig) -> str:
    """For example "backend=portable,splits=4,atomic=0,rows=128,..."."""
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return ",".join([f"backend={config.backend}", *format_pairs(values)])


def parse_config(text: str) -> GemmConfig:
    """The inverse of `format_config`. Raises ValueError, with the reason."""
    first, *pairs = text.split(",")
    name = first.partition("=")[2].strip()
    if name not in BACKENDS:
        raise ValueError(f"{name[:40]!r} is no back end; they are {', '.join(BACKENDS)}")
    config_type: type[GemmConfig] = BACKENDS[name].config_type
    known = {field.name: field for field in fields(config_type)}
    values = parse_pairs(pairs)
    if unknown := values.keys() - known.keys():
        raise ValueError(f"{name} has no {min(unknown)}; it has {', '.join(known)}")
    if missing := [n for n, field in known.items() if field.default is MISSING and n not in values]:
        raise ValueError(f"{name} also needs {', '.join(missing)}")
    for key, value in values.items():
        if known[key].type in (bool, "bool"):
            if value > 1:
                raise ValueError(f"{key} is {value}, but can only be 0 or 1")
            values[key] = bool(value)
    return config_type(**values)  # type: ignore[arg-type]
