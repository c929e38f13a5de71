"""Structs are read from the kernels' source, and filled by keyword."""

import numpy as np
import pytest

from graphconv.kernels.common import structs
from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.structs import Struct

SOURCE = """
#define AXES 2
typedef struct { int value; uint multiplier, shift; } Divisor;
typedef struct {
    long offset, stride[AXES][1]; /* a comment; with a semicolon */
    Divisor count[COUNTS];
    short flag;
    char unused[6];
} Job;
typedef struct { long offset; int count; } Tail;
typedef struct { char flag; int count; } Gap;
"""


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(structs, "source_text", lambda path: SOURCE)


def test_fields_lie_in_the_order_of_the_source():
    counts = [divisor(1), {"shift": 7, "value": 5, "multiplier": 6}]
    job = Struct("example.cl", "Job", COUNTS=2)(flag=8, count=counts, stride=[[3], [4]], offset=2)
    words = [2, 0, 3, 0, 4, 0, 1, 1, 0, 5, 6, 7, 8, 0]
    assert np.frombuffer(job.tobytes(), "<i4").tolist() == words


def test_a_missing_or_unknown_field_is_named():
    with pytest.raises(TypeError, match=r"\['shift'\].*\['shifts'\]"):
        Struct("example.cl", "Divisor")(value=1, multiplier=1, shifts=0)


@pytest.mark.parametrize(
    ("name", "cure"), [("Tail", r"\[4\];` after `count"), ("Gap", r"\[3\];` after `flag")]
)
def test_implicit_padding_is_refused(name, cure):
    with pytest.raises(TypeError, match=cure):
        Struct("example.cl", name)()
