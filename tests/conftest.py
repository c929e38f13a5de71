import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: the first example of a test often waits for a compiler.
settings.register_profile(
    "graphconv", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("graphconv")


def pytest_configure(config):
    """Keep the user's tuning records and overrides out of the tests, and the tests' out of theirs.

    Each worker gets a folder of its own. The driver's kernel cache stays where it is.
    """
    cache = tempfile.TemporaryDirectory(prefix="graphconv-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["GRAPHCONV_CACHE_DIR"] = cache.name
    for name in ("GRAPHCONV_CONFIG", "GRAPHCONV_DISABLE", "GRAPHCONV_DUMP_DIR"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def compiles_in_this_process(monkeypatch, request):
    """A child process for each of PoCL's compiles costs half again. The runtime's tests keep it."""
    if request.path.parent.name != "runtime":
        monkeypatch.setattr("graphconv.scheduler.device.programs.generate_code", lambda *_: None)
