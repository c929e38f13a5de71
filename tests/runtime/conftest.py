import os

import pytest

from tests.support.runtimes import open_runtime


@pytest.fixture(scope="session", params=["native", "staged"])
def runtime(request):
    """Shared by the tests that leave it as they found it."""
    opened = open_runtime(staged=request.param == "staged", queues=4)
    yield opened
    opened.close()


@pytest.fixture
def no_stored_binaries(tmp_path, monkeypatch):
    """For a test that holds a build, which another test's stored binary would skip."""
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path / "binaries"))


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def loop_name(request):
    return request.param


@pytest.fixture
def sized():
    """Picks the quick or the full size of a test."""
    is_long = os.environ.get("GRAPHCONV_LONG_TESTS") == "1"
    return lambda quick, full: full if is_long else quick


@pytest.fixture
def copies_on_the_host(runtime):
    """For a test that watches those copies. The staged runtime always makes them."""
    engine = runtime._state.engine
    if engine.info.has_unified_memory and not engine.driver.shares_host_memory:
        pytest.skip("this device's driver makes the only copy")
