"""Marks that several test files share."""

import os

import pytest

IS_LONG = os.environ.get("GRAPHCONV_LONG_TESTS") == "1"
long = pytest.mark.skipif(not IS_LONG, reason="set GRAPHCONV_LONG_TESTS=1")
