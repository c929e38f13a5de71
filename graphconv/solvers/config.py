"""A solver's configuration, and its text form."""

import re
from dataclasses import dataclass, fields
from typing import TypeAlias

from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.config_text import (
    format_config,
    format_pairs,
    parse_config,
    parse_pairs,
)

Variant: TypeAlias = dict[str, int]
"""A solver's own parameters, such as {"merge": 1}. One that is left out counts as zero."""

DEFAULT_TEXT = "default"
_BACKEND = re.compile(r"(?:^|,)\s*(?=backend\s*=)")


@dataclass(frozen=True)
class SolverConfig:
    """With the problem and the target, this fixes the graph. Zero always means the default."""

    variant: tuple[tuple[str, int], ...] = ()
    images: int = 0
    """In one slice of the batch."""
    max_splits: int = 0
    """Of any GEMM that takes its default configuration."""
    lean: int = 0
    """If set, those GEMMs take no workspace."""
    atomics: int = 0
    """If set, they add split parts atomically."""
    tf32: int = 0
    """If set, float32 GEMMs may round their operands to TF32."""
    gemm: GemmConfig | None = None
    """For every GEMM that it is valid for, which must be one at least."""

    @property
    def needs(self) -> frozenset[str]:
        """The entries of `allow` that it relies on."""
        uses = {"atomics": self.atomics or (self.gemm and self.gemm.atomic), "tf32": self.tf32}
        return frozenset(name for name, used in uses.items() if used)

    @property
    def text(self) -> str:
        """For example "merge=1,images=8,backend=cpu,splits=1,...", or "default"."""
        values = dict(self.variant) | {name: getattr(self, name) for name in _SHARED}
        pairs = format_pairs({name: value for name, value in values.items() if value})
        if self.gemm:
            pairs.append(format_config(self.gemm))
        return ",".join(pairs) or DEFAULT_TEXT


_SHARED = [field.name for field in fields(SolverConfig) if field.type is int]


def frozen_variant(variant: Variant) -> tuple[tuple[str, int], ...]:
    return tuple(sorted((name, int(value)) for name, value in variant.items() if value))


def parse_solver_config(text: str) -> SolverConfig:
    """The inverse of `SolverConfig.text`. Raises ValueError, with the reason."""
    if text.strip() == DEFAULT_TEXT:
        return SolverConfig()
    own, *rest = _BACKEND.split(text, maxsplit=1)
    values = parse_pairs(own.split(",") if own or not rest else [])
    shared = {name: values.pop(name, 0) for name in _SHARED}
    gemm = parse_config(rest[0]) if rest else None
    return SolverConfig(frozen_variant(values), gemm=gemm, **shared)
