"""Turns an expression into OpenCL C 1.2 functions, for any vector width."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from graphconv.kernels.common.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64, is_float
from graphconv.kernels.common.expression.operations import OPERATIONS
from graphconv.kernels.common.expression.tree import (
    CAST,
    Apply,
    Expression,
    Number,
    Operand,
    operands_of,
    terms,
)
from graphconv.kernels.common.source import source_text
from graphconv.scheduler.plan.tasks import DType, Program

_FLOAT64_PRAGMA = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
_WIDE_VECTORS_PRAGMA = """#if defined(__clang__) && defined(__x86_64__)
#pragma clang diagnostic ignored "-Wpsabi"
#endif
"""
_INLINE = "static inline __attribute__((always_inline))"
_PLACEHOLDER = re.compile(r"(?<![A-Za-z0-9])[TIU]\b|(?<=[a-z])N(?![A-Za-z])")
_CALL = re.compile(r"\b(\w+)_T\(")
_ROUNDINGS = {FLOAT16: "round_half_T({})", BFLOAT16: "round_bfloat_T({})"}


@dataclass(frozen=True)
class Function:
    """`NAME_WIDTH(one value for each of operands, const uint *numbers)`, for each width.

    Values have their `value_type`. A 16-bit float result may be unrounded: storing rounds it.
    """

    source: str
    """Needs no other file. Several may share a program."""
    operands: tuple[Operand, ...]
    """Those that the expression reads, by index."""
    numbers: tuple[int, ...]
    """The 32-bit words that `numbers` must point to, in private memory."""

    def prepended_to(self, program: Program) -> Program:
        return replace(program, body=self.source + program.body)


def value_type(dtype: DType) -> str:
    """The OpenCL type that holds a cell's value. A bool is 0 or 1."""
    if is_float(dtype):
        return "double" if dtype == FLOAT64 else "float"
    name = "long" if dtype.itemsize == 8 else "int"
    return f"u{name}" if dtype.kind == "u" and dtype.itemsize >= 4 else name


@lru_cache(maxsize=1024)
def render(expression: Expression, name: str, widths: tuple[int, ...] = (1,)) -> Function:
    writers = [_Writer(width) for width in dict.fromkeys(widths)]
    source = "".join(writer.function(expression, name) for writer in writers)
    if any(term.dtype == FLOAT64 for term in terms(expression)):
        source = _FLOAT64_PRAGMA + source
    if max(widths) > 4:
        source = _WIDE_VECTORS_PRAGMA + source
    return Function(source, tuple(operands_of(expression)), tuple(writers[0].numbers))


@cache
def _helpers() -> dict[str, str]:
    """The functions of functions.cl by name, without their comments."""
    text = re.sub(r"/\*.*?\*/\n?", "", source_text("common/expression/functions.cl"), flags=re.S)
    return {m[1]: m[0] for m in re.finditer(r"^T (\w+)_T\(.*?^}\n", text, re.S | re.M)}


class _Writer:
    """Writes one function at one width, with a statement for each term."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.suffix = str(width) if width > 1 else ""
        self.numbers: list[int] = []
        self.helpers: dict[str, str] = {}
        self.statements: list[str] = []
        self.names: dict[Expression, str] = {}

    def function(self, expression: Expression, name: str) -> str:
        parameters = []
        for operand in operands_of(expression):
            self.names[operand] = f"operand{operand.index}"
            parameters.append(f"{self.type(operand.dtype)} {self.names[operand]}")
            if operand.dtype == BOOL:  # any byte but 0 is true, and Pillow's masks hold 255
                self.names[operand] = self.assign(self.truth(f"{self.names[operand]} != 0"), BOOL)
        for term in terms(expression):
            if isinstance(term, Apply):
                text = self.cast(term) if term.operation == CAST else self.apply(term)
                self.names[term] = self.assign(text, term.dtype)
        lines = [f"return {self.value(expression)};"]
        signature = f"{name}_{self.width}({', '.join([*parameters, 'const uint *numbers'])})"
        body = "".join(f"    {line}\n" for line in self.statements + lines)
        head = f"{_INLINE}\n{self.type(expression.dtype)} {signature}"
        return "".join(self.helpers.values()) + f"{head} {{\n{body}}}\n"

    def type(self, dtype: DType) -> str:
        return value_type(dtype) + self.suffix

    def assign(self, text: str, dtype: DType) -> str:
        name = f"term{len(self.statements)}"
        self.statements.append(f"const {self.type(dtype)} {name} = {text};")
        return name

    def specialise(self, template: str, dtype: DType) -> str:
        """Fill in the types, and note the functions that the template calls."""
        signed = "long" if dtype.itemsize == 8 else "int"
        words = {"T": value_type(dtype), "I": signed, "U": f"u{signed}", "N": ""}
        for called in _CALL.findall(template):
            guard = f"HAS_{called}_{self.type(dtype)}"
            if called in _helpers() and guard not in self.helpers:
                head, _, body = _helpers()[called].partition("(")
                text = self.specialise(head, dtype) + "(" + self.specialise(body, dtype)
                self.helpers[guard] = f"#ifndef {guard}\n#define {guard}\n{_INLINE}\n{text}#endif\n"
        template = template.replace("IS_SCALAR", str(int(self.width == 1)))
        template = re.sub(r"\bS\b", value_type(dtype), template)
        return _PLACEHOLDER.sub(lambda match: words[match[0]] + self.suffix, template)

    def value(self, term: Expression) -> str:
        if not isinstance(term, Number):
            return self.names[term]
        # Each use has its own words, or the text would depend on which numbers are equal.
        scalar, first = value_type(term.dtype), len(self.numbers)
        kind = "f" if is_float(term.dtype) else "u" if scalar.startswith("u") else "i"
        cell = np.array([term.value], f"{kind}{max(term.dtype.itemsize, 4)}")
        self.numbers += cell.view(np.uint32).tolist()
        bits = f"numbers[{first}]"
        if cell.itemsize == 8:
            bits = f"(uint2)({bits}, numbers[{first + 1}])"
        return self.assign(f"({self.type(term.dtype)})(as_{scalar}({bits}))", term.dtype)

    def rounded(self, term: Expression) -> str:
        """The value that the term would have in memory. An operand may be an unrounded sum."""
        is_exact = isinstance(term, Number) or (isinstance(term, Apply) and term.operation == CAST)
        if is_exact or term.dtype not in _ROUNDINGS:
            return self.value(term)
        return self.assign(self.narrowed(self.value(term), term.dtype), term.dtype)

    def narrowed(self, text: str, dtype: DType) -> str:
        """A value of `dtype`'s value type, rounded or wrapped to `dtype` itself."""
        if dtype in _ROUNDINGS:
            return self.specialise(_ROUNDINGS[dtype], dtype).format(text)
        if dtype.itemsize >= 4 or dtype == BOOL:
            return text
        spare = 32 - 8 * dtype.itemsize
        if dtype.kind == "u":
            return f"({text}) & {2 ** (32 - spare) - 1}"
        return self.specialise(f"as_T(as_U({{}}) << {spare}) >> {spare}", dtype).format(text)

    def truth(self, comparison: str) -> str:
        """True is 1 for scalars and -1 for vectors, of the compared type's size."""
        return f"convert_int{self.suffix}({comparison}) & 1"

    def apply(self, term: Apply) -> str:
        row, dtype = OPERATIONS[term.operation], term.arguments[-1].dtype
        values = [self.rounded(a) if row.jumps else self.value(a) for a in term.arguments]
        for i in range(row.conditions):
            values[i] = self.specialise(f"(convert_I({values[i]}) != 0)", dtype)
        text = _with_arguments(self.specialise(str(row.template(dtype)), dtype), values)
        if row.is_test:
            return self.truth(text)
        return text if is_float(dtype) else self.narrowed(text, dtype)

    def cast(self, term: Apply) -> str:
        source, dtype = term.arguments[0].dtype, term.dtype
        value = self.rounded(term.arguments[0])
        if dtype == BOOL:
            return self.truth(f"{value} != 0")
        if (source, dtype) == (FLOAT64, FLOAT16):
            value = self.specialise(f"round_to_odd_T({value})", source)
        if value_type(source) == "ulong" and is_float(dtype):
            value = self.specialise(f"opaque_T({value})", source)
        saturation = "_sat" if is_float(source) and not is_float(dtype) else ""
        if saturation:  # NVIDIA's conversions do not all take NaN to 0
            value = f"{value} == {value} ? {value} : 0"
        return self.narrowed(f"convert_{self.type(dtype)}{saturation}({value})", dtype)


def _with_arguments(template: str, values: Iterable[str]) -> str:
    names = dict(zip("abc", values, strict=False))
    return re.sub(r"\b[abc]\b", lambda match: names[match[0]], template)
