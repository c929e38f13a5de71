"""The stated limits of a problem. They keep every coordinate that a kernel forms within int32."""

from graphconv.errors import ProblemError

MAX_EXTENT = 2**30
"""Of any size or option, of a padded axis, of the pixels of one image and of the terms of a sum."""
MAX_INT8_TERMS = 2**17 - 1
"""Of a sum. One more product of -128 and -128 would leave int32."""
MAX_ELEMENTS = 2**40
"""Of one tensor."""
MAX_PIXELS = 2**35
"""Of the whole batch. Each MAX_EXTENT of them take a slice of their own."""
MAX_TILES = 4096
"""Non-empty tilda tiles in all those slices.

One slice has about the product of min(stride, filter size) over the axes.
"""


def check_limit(what: str, value: int, limit: int, remedy: str) -> None:
    if value > limit:
        raise ProblemError(f"{what}: {value}, above the limit of {limit}; {remedy}")
