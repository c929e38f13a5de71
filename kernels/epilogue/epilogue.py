"""The host's half of epilogue.cl: what a kernel's program and arguments gain."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.expression import render
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.epilogue.chain import Chain, Frame
from graphconv.scheduler.plan.tasks import Argument, Program, Tensor, read

_SOURCE = "epilogue/epilogue.cl"
_NARROW_OFFSETS = 2**31 - 1


@dataclass(frozen=True)
class Epilogue:
    """What follows a sum, in this order and before the one rounding."""

    bias: Tensor | None = None
    """One for each channel, of the result's type."""
    addend: Tensor | None = None
    """Laid out like the result's tensor."""
    relu: bool = False
    chain: Chain | None = None
    """It reads the result and every one of its operands."""
    frame: Frame | None = None
    """Needed if the chain has operands. It serves every view of the result's tensor."""

    def __bool__(self) -> bool:
        return bool(self.bias or self.addend or self.relu or self.chain)

    @property
    def operands(self) -> tuple[Strided, ...]:
        return self.chain.operands if self.chain else ()

    @property
    def tensors(self) -> list[Tensor]:
        """All that it reads."""
        tensors = (self.bias, self.addend, *(operand.tensor for operand in self.operands))
        return [tensor for tensor in tensors if tensor]

    def arguments(self) -> tuple[Argument, ...]:
        """Those that EPILOGUE_PARAMETERS declares."""
        arguments: list[Argument] = [
            read(self.bias) if self.bias else None,
            read(self.addend) if self.addend else None,
            _flags(self.bias is not None, self.addend is not None, self.relu),
            *(read(operand.tensor, operand.part) for operand in self.operands),
        ]
        if self.chain and (words := render(self.chain.expression, "chain").numbers):
            arguments.append(_struct("ChainNumbers", CHAIN_NUMBERS=len(words))(word=words))
        if self.operands:
            arguments.append(self._layout())
        return tuple(arguments)

    def compiled_into(self, program: Program, *widths: int) -> Program:
        """`program`, able to apply this to single sums and to vectors of `widths`."""
        if not self.chain:
            return program
        vectors = sorted({*widths} - {1})
        function = render(self.chain.expression, "chain", (1, *vectors))
        defines = {
            "CHAIN_VECTORS(X)": " ".join(f"X({width})" for width in vectors),
            "CHAIN_NUMBERS": str(len(function.numbers)),
            "CHAIN_OPERANDS": str(len(self.operands)),
            "EACH_OPERAND(X, n)": "",
        }
        if self.operands:
            defines |= self._operand_defines()
        body = _joined(function.source, program.body)
        return replace(program, body=body, defines=(*program.defines, *defines.items()))

    @property
    def _is_wide(self) -> bool:
        """Whether an offset in the result or in an operand can need 64 bits."""
        assert self.frame
        outer = self.frame.digits(())[0]
        sizes = (operand.tensor.size for operand in self.operands)
        return max(self.frame.offset + outer.extent * outer.result, *sizes) > _NARROW_OFFSETS

    def _operand_defines(self) -> dict[str, str]:
        frame, operands = self.frame, self.operands
        assert frame
        return {
            "EACH_OPERAND(X, n)": " ".join(
                f"X(n, {i}, {KERNEL_NAMES[operand.tensor.dtype]}, {frame.is_alike(operand):d})"
                for i, operand in enumerate(operands)
            ),
            "CHAIN_DIGITS": str(len(frame.digits(operands))),
            "CHAIN_OFFSET": "long" if self._is_wide else "int",
        }

    def _layout(self) -> np.void:
        frame, operands = self.frame, self.operands
        assert frame
        digits = frame.digits(operands)
        return _struct("ChainLayout", CHAIN_OPERANDS=len(operands), CHAIN_DIGITS=len(digits))(
            result=frame.offset,
            operand=[operand.offset for operand in operands],
            digit=[
                {
                    "count": digit.extent,
                    "result": digit.result,
                    "operand": digit.operands,
                    "by_result": divisor(min(digit.result, _NARROW_OFFSETS)),
                }
                for digit in digits
            ],
        )


NO_EPILOGUE = Epilogue()


@cache
def _struct(name: str, **lengths: int) -> Struct:
    return Struct(_SOURCE, name, **lengths)


@cache
def _flags(has_bias: bool, has_addend: bool, relu: bool) -> np.void:
    return _struct("EpilogueFlags")(has_bias=has_bias, has_addend=has_addend, relu=relu)


@lru_cache(maxsize=256)
def _joined(function: str, body: str) -> str:
    """One string for equal programs, so that it is hashed once."""
    return function + body
