"""The numbers of an activation, which a fused kernel's job holds in an array of one length."""

from graphconv.kernels.common.expression import Expression, render

_MOST_NUMBERS = 8


def has_few_numbers(*expressions: Expression) -> bool:
    return all(len(render(each, "f").numbers) <= _MOST_NUMBERS for each in expressions)


def padded_numbers(expression: Expression) -> list[int]:
    words = render(expression, "f").numbers
    return [*words, *[0] * (_MOST_NUMBERS - len(words))]
