"""Turns the operations that follow a convolution into its epilogue."""

from dataclasses import replace

from graphconv.kernels.common.expression import (
    Apply,
    Expression,
    Operand,
    operands_of,
    substitute,
    terms,
)
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.epilogue import MAX_OPERANDS, Chain, Epilogue, Frame
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import Tensor

_KEEP_NAN = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "abs", "square", "sqrt", "exp", "erf"}
    | {"maximum", "minimum", "clip", "relu", "relu6", "sigmoid", "tanh", "silu", "gelu"}
    | {"gelu_tanh", "hard_sigmoid", "hard_swish"}
)
"""Operations whose result is NaN if any argument is."""


def can_fuse(problem: Problem, chain: Chain) -> bool:
    """Whether `chain` can run in the kernels of `problem`."""
    indices = [operand.index for operand in operands_of(chain.expression)]
    return (
        problem.direction != "backward_weights"
        and chain.expression.dtype == problem.result[2]
        and 0 in indices
        and len(indices) <= 1 + MAX_OPERANDS
    )


def epilogue_of(chain: Chain, frame: Frame, bias: Tensor | None) -> Epilogue:
    """A leading bias, addend and ReLU become flags, which need no program of their own.

    `frame` has the indices [outer, group, channel, *axes].
    """
    expression, operands = chain.expression, chain.operands
    result = Operand(0, expression.dtype)
    by_channel = Frame(frame.shape, (0, frame.shape[2], 1, *[0] * len(frame.shape[3:])))

    def peel(operation: str, lies_in: Frame | None = None) -> Apply | None:
        """Remove the only use of the result, if it is `operation` with an operand that lies so."""
        nonlocal expression
        uses = [t for t in terms(expression) if isinstance(t, Apply) and result in t.arguments]
        if len(uses) != 1 or uses[0].operation != operation:
            return None
        if lies_in and not (
            (other := _added(uses[0], operands))
            and lies_in.is_alike(other)
            and other.offset == lies_in.offset
            and not other.part
        ):
            return None
        expression = _replaced(expression, uses[0], result)
        return uses[0]

    bias = bias or _tensor(peel("add", by_channel), operands)
    addend = _tensor(peel("add", frame), operands)
    epilogue = Epilogue(bias, addend, relu=peel("relu") is not None)
    if expression == result:
        return epilogue
    used = operands_of(expression)[1:]
    numbering = {old.index: Operand(new, old.dtype) for new, old in enumerate(used, 1)}
    rest = Chain(substitute(expression, numbering), tuple(operands[old.index - 1] for old in used))
    return replace(epilogue, chain=rest, frame=frame if used else None)


def keeps_nan(chain: Chain) -> bool:
    """Whether a sum that is NaN is sure to give NaN."""
    spoilt: set[Expression] = {Operand(0, chain.expression.dtype)}
    for term in terms(chain.expression):
        if isinstance(term, Apply) and term.operation in _KEEP_NAN and spoilt & {*term.arguments}:
            spoilt.add(term)
    return chain.expression in spoilt


def _added(term: Apply, operands: tuple[Strided, ...]) -> Strided | None:
    others = [a.index for a in term.arguments if isinstance(a, Operand) and a.index]
    return operands[others[0] - 1] if others else None


def _tensor(term: Apply | None, operands: tuple[Strided, ...]) -> Tensor | None:
    added = _added(term, operands) if term else None
    return added.tensor if added else None


def _replaced(expression: Expression, old: Expression, new: Expression) -> Expression:
    done = {old: new}
    for term in terms(expression):
        if isinstance(term, Apply) and term not in done:
            done[term] = replace(term, arguments=tuple(done.get(a, a) for a in term.arguments))
    return done[expression]
