"""Marks that several test files share."""

import os

import pytest

long = pytest.mark.skipif(
    os.environ.get("GRAPHCONV_LONG_TESTS") != "1", reason="set GRAPHCONV_LONG_TESTS=1"
)
